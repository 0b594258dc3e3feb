"""Each op in calls that the ONNX exporter knows. It needs onnxscript, as the exporter does."""

from . import dense, packed, recurrent  # noqa: F401
