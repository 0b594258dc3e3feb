"""From an answer's tokens to its text."""

import codecs
from collections.abc import Callable
from typing import Any

REASONING_MARKS = ("<think>", "</think>")


def token_bytes(tokenizer: Any) -> Callable[[int], bytes]:
    """Gives the UTF-8 that a token adds to an answer, which for a control token is none."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {symbol: bytes([byte]) for byte, symbol in bytes_to_unicode().items()}
    added = tokenizer.added_tokens_decoder

    def bytes_of(token: int) -> bytes:
        if token in added:
            text = added[token].content
            return text.encode() if not added[token].special or text in REASONING_MARKS else b""
        symbols = tokenizer.convert_ids_to_tokens(token) or ""
        return b"".join(byte_of.get(symbol) or symbol.encode() for symbol in symbols)

    return bytes_of


def text_stream(tokenizer: Any) -> Callable[[int], str]:
    """Gives the text that each next token completes. Only part of a character is ever held back."""
    bytes_of, decoder = token_bytes(tokenizer), codecs.getincrementaldecoder("utf-8")("replace")
    return lambda token: decoder.decode(bytes_of(token))
