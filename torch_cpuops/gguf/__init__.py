"""Opens GGUF files as transformers models. Only calling the loaders needs transformers."""

from .listing import list_file as list_file
from .memory import available_bytes as available_bytes
from .model import ModelFile as ModelFile
from .model import load_gguf
from .vocabulary import load_gguf_tokenizer

__all__ = ["load_gguf", "load_gguf_tokenizer"]
