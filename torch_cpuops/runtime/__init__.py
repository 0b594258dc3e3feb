"""Runs requests on a model's plan: caches, the prefix cache, one sampler and one engine.

It sees a model only through `protocols`, and never imports transformers.
"""

from .advancing import Rectangle as Rectangle
from .advancing import advance as advance
from .advancing import advance_in_pieces as advance_in_pieces
from .engine import Engine as Engine
from .failures import void as void
from .failures import voiding as voiding
from .memory import hold_memory as hold_memory
from .prefixes import Prefixes as Prefixes
from .rooms import Rooms as Rooms
from .rooms import check_cache_dtype as check_cache_dtype
from .sampling import Sampling as Sampling
from .sampling import argmax as argmax
from .tables import Tables as Tables
