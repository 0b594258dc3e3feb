"""Writes a transformers model as a GGUF file, with the loader's tables in reverse."""

from .encoding import check_file_format as check_file_format
from .model import save_gguf as save_gguf
