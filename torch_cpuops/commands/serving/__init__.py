"""Fits transformers' OpenAI-compatible server to one loaded model. It needs the `serve` extra."""

# transformers imports these only if they are present, and fails obscurely without them.
import fastapi  # noqa: F401
import openai  # noqa: F401

from .app import serve as serve
from .engine import manage as manage
