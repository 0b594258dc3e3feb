"""Runs one `transformers` model on the kernels, and undoes that.

Each kind of module has a file with a `recognise` function, which checks a module by running it, and
the `Replacement` that then stands in for one of its methods. `_patch` walks the model with them.
"""

from ._patch import patch, unpatch
from ._report import Entry, Report

__all__ = ["Entry", "Report", "patch", "unpatch"]
