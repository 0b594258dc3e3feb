"""Teaches `FlopCounterMode` and `torch.onnx.export` our ops. Importing it is all that it takes."""

from importlib import import_module

from .._core.when_imported import when_imported
from . import flops  # noqa: F401

# The exporter loads its own translations there, before it first lists them.
when_imported(
    "torch.onnx._internal.exporter._torchlib.ops", lambda: import_module(".onnx", __name__)
)
