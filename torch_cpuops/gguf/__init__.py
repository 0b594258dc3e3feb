"""Opens GGUF files as transformers models, and writes them. Only a call needs transformers."""

from .hub import download_failure as download_failure
from .listing import list_file as list_file
from .memory import available_bytes as available_bytes
from .memory import check_available as check_available
from .model import ModelFile as ModelFile
from .model import load_gguf
from .saving import check_file_format as check_file_format
from .saving import save_gguf
from .vocabulary import load_gguf_tokenizer

__all__ = ["load_gguf", "load_gguf_tokenizer", "save_gguf"]
