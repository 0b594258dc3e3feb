"""From an answer's tokens to its text."""

import codecs
import re
from collections.abc import Callable
from typing import Any

from .reasoning import reasoning_marks

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def token_bytes(tokenizer: Any) -> Callable[[int], bytes]:
    """Gives the UTF-8 that a token adds to an answer: none for a control token but reasoning's."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {symbol: bytes([byte]) for byte, symbol in bytes_to_unicode().items()}
    added, marks = tokenizer.added_tokens_decoder, " ".join(reasoning_marks(tokenizer))

    def text_of(symbols: str) -> str:
        """After another token, since a decoder drops the space that starts a text."""
        return tokenizer.convert_tokens_to_string(["a", symbols])[1:]

    is_byte_level = text_of("Ġ") == " "

    def bytes_of(token: int) -> bytes:
        if not (symbols := tokenizer.convert_ids_to_tokens(token)):
            return b""
        if token in added and added[token].special:
            return symbols.encode() if symbols in marks else b""
        if not is_byte_level:
            byte = _BYTE_TOKEN.fullmatch(symbols)
            return bytes.fromhex(byte[1]) if byte else text_of(symbols).encode()
        if token in added:
            return symbols.encode()
        return b"".join(byte_of.get(symbol) or symbol.encode() for symbol in symbols)

    return bytes_of


def text_stream(tokenizer: Any) -> Callable[[int], str]:
    """Gives the text that each next token completes. Only part of a character is ever held back."""
    bytes_of, decoder = token_bytes(tokenizer), codecs.getincrementaldecoder("utf-8")("replace")
    return lambda token: decoder.decode(bytes_of(token))
