"""Qwen2 and Qwen2.5, whose q, k and v have biases."""

from ..settings import transformer_settings
from .common import Architecture

ARCHITECTURE = Architecture(
    model_type="qwen2",
    settings=lambda metadata, layers, tensors: transformer_settings(metadata, "qwen2"),
)
