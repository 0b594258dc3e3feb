"""Reads a request's fields. One that would change the answer is honoured, or refused by name.

All is checked before an answer begins, because a stream sends its status first.
"""

import json
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from typing_extensions import Self

from .._core.text import quoted
from ..runtime import Sampling
from .errors import Refusal

MOST_DEPTH = 64
_Item = TypeVar("_Item")


def _within(name: str) -> Any:
    low, high = Sampling.RANGES[name]
    return Field(None, ge=low, le=high, allow_inf_nan=False)


# A lone value stands for a list of one.
Several = Annotated[list[_Item], BeforeValidator(lambda x: x if isinstance(x, list) else [x])]
Length = Annotated[int, Field(ge=1, le=1 << 63)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Choices = Annotated[int, Field(ge=1, le=128)]
_Penalty = Annotated[float, Field(ge=-100, le=100, allow_inf_nan=False)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


def read_json(text: str | bytes, name: str) -> Any:
    too_deep = ValueError(f"{name} is nested deeper than the limit of {MOST_DEPTH} levels")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    level = [[value]]
    for _ in range(MOST_DEPTH + 1):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [x for group in groups for x in group if type(x) in (dict, list)]):
            return value
    raise too_deep


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    IGNORED: ClassVar[tuple[str, ...]] = ("user",)  # They leave the answer as it is.
    REFUSED: ClassVar[dict[str, tuple[object, ...]]] = {}  # with the values that ask for nothing

    model: str | None = None

    @classmethod
    def read(cls, body: bytes, model: str) -> Self:
        if not isinstance(given := read_json(body, "the body"), dict):
            raise ValueError("the body must be a JSON object")
        given = {k: v for k, v in given.items() if v is not None and k not in cls.IGNORED}
        for name, neutral in cls.REFUSED.items():
            if name in given and given.pop(name) not in neutral:
                raise unsupported(name)
        try:
            fields = cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error.errors(include_url=False)[0]) from None
        if fields.model not in (None, model):
            raise unknown_model(400, fields.model, model)
        return fields


def unsupported(name: str, reason: str = "") -> Refusal:
    message = f"this server does not support `{name}`{reason and ': '}{reason}"
    return Refusal(400, message, "unsupported_parameter", name)


def unknown_model(status: int, asked: object, served: str) -> Refusal:
    message = f"this server has only the model '{served}', not {quoted(asked)}"
    return Refusal(status, message, "model_not_found", "model")


def _refusal(fault: Any) -> Refusal:
    name, value = ".".join(map(str, fault["loc"])), fault["input"]
    if fault["type"] == "extra_forbidden":
        return Refusal(422, f"`{name}` is not a field of this request", "unknown_parameter", name)
    if fault["type"] == "missing":
        return Refusal(400, f"`{name}` is missing", "missing_required_parameter", name)
    shown = "an object" if isinstance(value, dict) else quoted(value)
    reason = fault["msg"].replace("Input", "it", 1).replace(" after validation", "")
    return Refusal(400, f"`{name}` is {shown}: {reason[0].lower()}{reason[1:]}", param=name)


class AnswerFields(Fields):
    """Of every route that generates. None leaves a setting to the server's flags."""

    IGNORED: ClassVar[tuple[str, ...]] = (
        *("user", "safety_identifier", "metadata", "store", "service_tier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    # transformers' own server takes the last, with any argument of `generate`.
    REFUSED: ClassVar[dict[str, tuple[object, ...]]] = {"moderation": (), "generation_config": ()}

    temperature: float | None = _within("temperature")
    top_p: float | None = _within("top_p")
    min_p: float | None = _within("min_p")
    top_k: int | None = Field(None, ge=-1, le=1 << 31)
    repetition_penalty: float | None = _within("repetition_penalty")
    presence_penalty: float | None = _within("presence_penalty")
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[str, _Penalty] = {}
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    stop: Several[_Stop] = Field([], max_length=16)
    stream: bool = False
    stream_options: dict[str, bool | None] = {}
    cache_salt: str | None = Field(None, max_length=1024)

    def sampling(self, defaults: dict[str, Any], vocabulary: int) -> Sampling:
        given = self.model_dump(include={*Sampling.RANGES, "frequency_penalty"}, exclude_none=True)
        if self.top_k == -1:
            given["top_k"] = 0
        if not all(x.isdecimal() and int(x[:20]) < vocabulary for x in self.logit_bias):
            raise ValueError(f"`logit_bias` must map token ids under {vocabulary} to numbers")
        biases = {int(token): bias for token, bias in self.logit_bias.items()}
        return Sampling(**defaults | given, biases=biases)


class ConversationFields(AnswerFields):
    """Of the routes that use the chat template."""

    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}
