"""Qwen2 and Qwen2.5, whose q, k and v have biases."""

from ..settings import DECODER
from .common import Architecture

ARCHITECTURE = Architecture(name="qwen2", model_type="qwen2", keys=DECODER)
