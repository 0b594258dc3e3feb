"""One answer, from its tokens to the parts that a client gets. It runs on the engine's thread."""

import codecs
from collections import deque
from typing import NamedTuple

from ..runtime import Request
from .parsing import AnswerParser, Part
from .stop_strings import StopFilter
from .vocabulary import Vocabulary


class Delta(NamedTuple):
    parts: list[Part]
    tokens: range  # the places in the answer that are new, whose text may yet be held back
    finish: str | None = None  # OpenAI's reason, or "error"


class Choice:
    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        stops: list[str],
        parser: AnswerParser | None,
    ) -> None:
        self.request, request.listener = request, self._hear
        self.news: deque[Delta] = deque()  # which another thread takes
        self.reasoning_tokens = 0
        self._vocabulary, self._stops, self._parser = vocabulary, StopFilter(stops), parser
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._told = 0  # tokens

    def _hear(self, request: Request) -> bool:
        if (token := request.tokens[-1]) in request.end_tokens:
            return True
        parts = self._parts(self._stops.add(self._decoder.decode(self._vocabulary.said(token))))
        if parts:
            self._tell(parts)
        return self._stops.has_stopped or bool(self._parser and self._parser.is_complete)

    def end(self) -> None:
        request, parser, stops = self.request, self._parser, self._stops
        request.listener = request.constraint = None  # Now nothing waits for the cycle collector.
        if request.error is not None:
            return self._tell([], "error")
        rest = "" if stops.has_stopped else stops.flush() + self._decoder.decode(b"", final=True)
        parts = self._parts(rest) + (parser.flush() if parser else [])
        has_called = parser and parser.calls and (request.finish == "stop" or parser.is_complete)
        return self._tell(parts, "tool_calls" if has_called else request.finish)

    def _parts(self, text: str) -> list[Part]:
        if not text:
            return []
        return self._parser.feed(text) if self._parser else [Part("content", text)]

    def _tell(self, parts: list[Part], finish: str | None = None) -> None:
        start, self._told = self._told, len(self.request.tokens)
        if parts and parts[-1].kind == "reasoning":
            self.reasoning_tokens = self._told
        self.news.append(Delta(parts, range(start, self._told), finish))
