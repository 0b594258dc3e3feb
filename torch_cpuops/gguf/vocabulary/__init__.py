"""Between a file's `tokenizer.*` keys and a transformers tokenizer."""

from .reading import build_tokenizer as build_tokenizer
from .reading import load_gguf_tokenizer as load_gguf_tokenizer
from .special_tokens import end_token_ids as end_token_ids
from .special_tokens import pad_token_id as pad_token_id
from .special_tokens import special_token_id as special_token_id
from .special_tokens import suppressed_token_ids as suppressed_token_ids
from .writing import tokenizer_metadata as tokenizer_metadata
