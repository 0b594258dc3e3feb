"""Opens ternary GGUF files as transformers models. Only calling the loaders needs transformers."""

from .model import load_gguf
from .tokenizer import load_gguf_tokenizer

__all__ = ["load_gguf", "load_gguf_tokenizer"]
