"""Qwen3, whose tensors are only renamed."""

from ..settings import DECODER
from .common import Architecture

ARCHITECTURE = Architecture(name="qwen3", model_type="qwen3", keys=DECODER)
