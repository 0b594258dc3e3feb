"""llama.cpp's tokenizer, through llama-cpp-python."""

import ctypes
import logging
import tempfile
from pathlib import Path

import llama_cpp

from ..writer import Contents


class Oracle:
    def __init__(self, path):
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        parameters = llama_cpp.llama_model_default_params()
        parameters.vocab_only = True
        model = llama_cpp.llama_model_load_from_file(bytes(path), parameters)
        assert model, f"llama.cpp refuses {path}"
        self._vocabulary = llama_cpp.llama_model_get_vocab(model)

    @classmethod
    def of(cls, metadata):
        with tempfile.TemporaryDirectory() as folder:
            contents = Contents({"general.architecture": "llama"} | metadata)
            return cls(contents.write(Path(folder, "vocabulary.gguf")))

    def encode(self, text):
        data = text.encode()
        ids = (llama_cpp.llama_token * (3 * len(data) + 8))()
        count = llama_cpp.llama_tokenize(
            self._vocabulary, data, len(data), ids, len(ids), True, True
        )
        return ids[:count]

    def bytes_of(self, token):
        data = ctypes.create_string_buffer(1024)
        count = llama_cpp.llama_token_to_piece(self._vocabulary, token, data, len(data), 0, False)
        return data.raw[:count]
