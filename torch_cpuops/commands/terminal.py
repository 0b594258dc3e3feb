"""Shows a model's tokens, and text from a file, safely on a terminal."""

import codecs
import re
import sys
from collections.abc import Callable
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_REASONING_MARKS = ("<think>", "</think>")


def show(text: str) -> None:
    """Prints at once, escaping what the terminal cannot encode and controls but tab and newline."""
    text = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def text_stream(tokenizer: Any) -> Callable[[int], str]:
    """Gives the text that each next token completes. Only part of a character is ever held back."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {symbol: bytes([byte]) for byte, symbol in bytes_to_unicode().items()}
    added, decoder = (
        tokenizer.added_tokens_decoder,
        codecs.getincrementaldecoder("utf-8")("replace"),
    )

    def text_of(token: int) -> str:
        if token in added:
            text = added[token].content
            is_shown = not added[token].special or text in _REASONING_MARKS
            return decoder.decode(text.encode()) if is_shown else ""
        symbols = tokenizer.convert_ids_to_tokens(token) or ""
        return decoder.decode(b"".join(byte_of.get(s) or s.encode() for s in symbols))

    return text_of
