"""Runs a model on the kernels, and decodes from it.

Each kind of module has a file with a `recognise` function, which checks a module by running it, and
the `Replacement` that then stands in for one of its methods. `patch` walks the model with them.
`fuse` adds the replacements that only packed models gain from.
"""

from .decoding import Sampling as Sampling
from .decoding import stream_tokens as stream_tokens
from .fusion import fuse
from .patching import patch, unpatch
from .quantizing import quantize
from .report import Entry, Report
from .stepper import prepare_step as prepare_step

__all__ = ["Entry", "Report", "fuse", "patch", "quantize", "unpatch"]
