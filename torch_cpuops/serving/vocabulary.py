"""Each token's text, in tables that any thread may read, which it may not a tokenizer."""

from collections.abc import Collection
from typing import Any

from ..runtime import Logprob
from ..text import token_bytes

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Vocabulary:
    def __init__(self, tokenizer: Any, marks: Collection[str]) -> None:
        """Control tokens add nothing to an answer, but for the `marks` that its parser needs."""
        self._said = dict(enumerate(map(token_bytes(tokenizer), range(len(tokenizer)))))
        self._added = {token: text.encode() for text, token in tokenizer.get_added_vocab().items()}
        self._said |= {token: text for token, text in self._added.items() if text.decode() in marks}

    def said(self, token: int) -> bytes:
        return self._said.get(token, b"")  # A model may have spare rows.

    def spelled(self, token: int) -> bytes:
        return self._added.get(token) or self.said(token)

    def name(self, token: int) -> str:
        """As OpenAI's API shows it."""
        try:
            return self.spelled(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.spelled(token))

    def entry(self, token: int, logprob: Logprob) -> dict[str, Any]:
        """In the form of chat completions and responses."""
        top = [self._scored(*each) for each in logprob.top]
        return self._scored(token, logprob.value) | {"top_logprobs": top}

    def _scored(self, token: int, value: float) -> dict[str, Any]:
        spelled = list(self.spelled(token))
        return {"token": self.name(token), "logprob": finite(value), "bytes": spelled}


def finite(logprob: float) -> float:
    return max(_LEAST_LOGPROB, logprob)
