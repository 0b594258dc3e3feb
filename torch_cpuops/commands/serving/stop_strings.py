"""Ends an answer before a stop string, as OpenAI's API does.

transformers' own criterion leaves the string in the answer, also matches one that starts in the
prompt, and goes through the vocabulary for each request.
"""

from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ...text import token_bytes


class StopFilter:
    """Works on tokens, because the server parses reasoning and tool calls from them."""

    def __init__(self, tokenizer: Any, strings: list[str]) -> None:
        self._tokenizer, self._bytes_of = tokenizer, token_bytes(tokenizer)
        self._stops = [string.encode() for string in strings]
        self._held: list[tuple[int, bytes]] = []
        self.has_stopped = False

    def add(self, token: int) -> list[int]:
        """The tokens that can no longer be part of a stop string."""
        self._held.append((token, self._bytes_of(token)))
        text = b"".join(piece for _, piece in self._held)
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            tokens, rest = self._take(min(starts))
            self._held, self.has_stopped = [], True
            return tokens + self._spell(text[min(starts) - rest : min(starts)])
        open_starts = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        return self._take(next(open_starts, len(text)))[0]

    def flush(self) -> list[int]:
        tokens, self._held = [token for token, _ in self._held], []
        return tokens

    def _take(self, size: int) -> tuple[list[int], int]:
        """Releases the whole tokens in the first `size` bytes, and counts the bytes left over."""
        tokens = []
        while self._held and len(self._held[0][1]) <= size:
            token, piece = self._held.pop(0)
            tokens.append(token)
            size -= len(piece)
        return tokens, size

    def _spell(self, piece: bytes) -> list[int]:
        """Tokens for the head of one that a stop string cuts, which may be half a character."""
        symbols = "".join(map(bytes_to_unicode().__getitem__, piece))
        return [token.id for token in self._tokenizer.backend_tokenizer.model.tokenize(symbols)]
