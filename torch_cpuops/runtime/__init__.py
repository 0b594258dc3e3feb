"""Runs requests on a model's plan: caches, the prefix cache, one sampler and one engine.

It never imports transformers.
"""

from .advancing import Rectangle as Rectangle
from .advancing import padding_ends as padding_ends
from .engine import Engine as Engine
from .failures import void as void
from .failures import voiding as voiding
from .native import NativePlan as NativePlan
from .prefixes import Prefixes as Prefixes
from .protocols import Chunk as Chunk
from .request import Constraint as Constraint
from .request import Request as Request
from .rooms import Rooms as Rooms
from .rooms import check_cache_dtype as check_cache_dtype
from .sampling import Logprob as Logprob
from .sampling import Sampling as Sampling
from .sampling import argmax as argmax
