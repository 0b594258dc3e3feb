"""Each op in calls that the ONNX exporter knows. It needs onnxscript, as the exporter does."""

from . import dense, layers, packed, recurrent  # noqa: F401
