"""Qwen3, whose tensors are only renamed."""

from ..settings import transformer_settings
from .common import Architecture

ARCHITECTURE = Architecture(
    model_type="qwen3",
    settings=lambda metadata, layers, tensors: transformer_settings(metadata, "qwen3"),
)
