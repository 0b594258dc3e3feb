"""`/v1/completions`."""

import codecs
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ..runtime import Logprob
from .choice import Delta
from .fields import AnswerFields, Choices, TopLogprobs, unsupported
from .model import Order, TextModel
from .reply import ChoicesReply, Json
from .vocabulary import finite

MOST_ECHOED = 1 << 21  # tokens, each counted once more for every alternative


def _unless_false(value: object) -> object:
    return None if value is False else value


class _Fields(AnswerFields):
    REFUSED = AnswerFields.REFUSED | {"suffix": ("",)}

    prompt: Any
    n: Choices = 1
    best_of: Choices = 1
    max_tokens: int | None = Field(None, ge=0, le=1 << 63)
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(_unless_false)] = None
    echo: bool = False


class _Offsets:
    """Where each next token begins in a text, in characters."""

    def __init__(self, bytes_of: Callable[[int], bytes], start: int) -> None:
        self._bytes_of, self._at = bytes_of, start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, token: int) -> int:
        start = self._at
        self._at += len(self._decoder.decode(self._bytes_of(token)))
        return start


class Completions(ChoicesReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"
    fields: _Fields

    def __init__(self, model: TextModel, body: bytes) -> None:
        super().__init__(model)
        fields = self.fields = _Fields.read(body, model.name)
        if fields.best_of > fields.n:
            raise unsupported("best_of", "ask for `n` answers with `logprobs`, and choose")
        self.n, self._prompts = fields.n, _prompts(fields.prompt)
        self._top = fields.logprobs
        self._offsets: dict[int, _Offsets] = {}  # of the answers that have begun

    @property
    def count(self) -> int:
        return len(self._prompts) * self.n

    def prepare(self, key: str) -> None:
        fields, top = self.fields, self._top
        prompts = [self.model.prompter.raw(prompt).tokens for prompt in self._prompts]
        if fields.echo and sum(map(len, prompts)) * self.n * (1 + (top or 0)) > MOST_ECHOED:
            raise ValueError(f"`echo` gives at most {MOST_ECHOED:,} tokens and alternatives in all")
        order = Order(fields, key, self.n, fields.max_tokens, top, fields.echo and top is not None)
        self.choices = [x for prompt in prompts for x in self.model.completions(prompt, order)]

    def events(self, index: int, delta: Delta) -> str:
        return self.chunk([self.whole_choice(index, [delta])])

    def whole_choice(self, index: int, deltas: list[Delta]) -> Json:
        """Of these deltas. The echo comes with an answer's first."""
        request, rows = self.choices[index].request, []
        text = "".join([part.text for delta in deltas for part in delta.parts])
        if index not in self._offsets and (self.fields.echo or self._top is not None):
            prompt = self._prompt_text(index)
            self._offsets[index] = _Offsets(self.model.vocabulary.said, len(prompt))
            if self.fields.echo:
                text = prompt + text
            if request.scores_prompt:
                rows = self._echoed_rows(index, prompt)
        logprobs = None
        if self._top is not None:
            for place in range(deltas[0].tokens.start, deltas[-1].tokens.stop):
                token = request.tokens[place]
                rows.append(self._row(token, request.logprobs[place], self._offsets[index](token)))
            names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
            logprobs = {name: [row[i] for row in rows] for i, name in enumerate(names)}
        finish = deltas[-1].finish
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _prompt_text(self, index: int) -> str:
        if isinstance(prompt := self._prompts[index // self.n], str):
            return prompt
        return b"".join(map(self.model.vocabulary.spelled, prompt)).decode(errors="replace")

    def _echoed_rows(self, index: int, text: str) -> list[Sequence[Any]]:
        request, spelled = self.choices[index].request, self.model.vocabulary.spelled
        first, *others = request.prompt
        offsets = _Offsets(spelled, 0)
        is_added = isinstance(self._prompts[index // self.n], str)
        if not is_added or text.encode().startswith(spelled(first)):  # unlike an added BOS
            offsets(first)
        pairs = zip(others, request.prompt_logprobs, strict=True)
        rows = [self._row(token, logprob, offsets(token)) for token, logprob in pairs]
        return [(self.model.vocabulary.name(first), None, None, 0), *rows]

    def _row(self, token: int, logprob: Logprob, offset: int) -> Sequence[Any]:
        name = self.model.vocabulary.name
        top: dict[str, float] = {}
        for each, value in (*logprob.top, (token, logprob.value)):
            top.setdefault(name(each), finite(value))
        return name(token), finite(logprob.value), top, offset


def _prompts(prompt: Any) -> list[str | list[int]]:
    def is_one(value: Any) -> bool:
        is_tokens = isinstance(value, list) and all(type(each) is int for each in value)
        return is_tokens or isinstance(value, str)

    prompts = [prompt] if is_one(prompt) else prompt
    if not (isinstance(prompts, list) and all(map(is_one, prompts))):
        raise ValueError("`prompt` must be a string, a list of token ids, or a list of those")
    return prompts
