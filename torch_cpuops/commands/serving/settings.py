"""From a request's fields to the arguments of the served model's `generate`.

Every value is checked here, because a streamed answer has sent its status before it generates.
"""

import secrets
from typing import Any

from ..._core.text import quoted
from ...runtime import Sampling
from ..flags import RANGES

MOST_STOP_STRINGS = 16
MOST_STOP_CHARACTERS = 256
EXTRA_FIELDS = ("top_k", "min_p", "repetition_penalty")  # beyond OpenAI's

# Each field and the setting that it gives. Of two for one setting, the later counts.
_NUMBERS = {
    **{name: name for name in (*Sampling.RANGES, "seed")},
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_new_tokens"),
}
_INTEGERS = ("top_k", "seed", "max_new_tokens")
# Fields that the server would ignore or misread, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "text": ({}, {"format": {"type": "text"}}),
    "modalities": (["text"],),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "previous_response_id": (),
    "conversation": (),
    "generation_config": (),  # any argument of `generate`, some of which name code to download
}


def check_supported(body: dict[str, Any]) -> None:
    for name, neutral in _UNSUPPORTED.items():
        if body.get(name) is not None and body[name] not in neutral:
            raise ValueError(f"this server does not support `{name}`")


def generation_arguments(
    body: dict[str, Any], defaults: dict[str, Any], vocabulary_size: int
) -> dict[str, Any]:
    settings = dict(defaults)
    for field, name in _NUMBERS.items():
        if body.get(field) is not None:
            settings[name] = _number(field, body[field], *RANGES[name], name in _INTEGERS)
    if settings["seed"] is None:  # or the last request's seed would decide this answer too
        settings["seed"] = secrets.randbits(63)
    frequency_penalty = body.get("frequency_penalty") or 0
    sampling = Sampling(
        **{name: settings.pop(name) for name in Sampling.RANGES},
        frequency_penalty=_number("frequency_penalty", frequency_penalty, -100, 100),
        biases=_biases(body.get("logit_bias"), vocabulary_size),
    )
    return settings | {"sampling": sampling, "stop_strings": _stop_strings(body.get("stop"))}


def _number(name: str, value: Any, low: float, high: float, is_integer: bool = False) -> float:
    if type(value) not in ((int,) if is_integer else (int, float)) or not low <= value <= high:
        shown = "an object" if isinstance(value, dict) else quoted(value)
        kind = "an integer" if is_integer else "a number"
        raise ValueError(f"`{name}` is {shown}; expected {kind} from {low} to {high}")
    return value if is_integer else float(value)


def _stop_strings(stop: Any) -> list[str]:
    strings = [] if stop is None else stop if isinstance(stop, list) else [stop]
    if len(strings) > MOST_STOP_STRINGS or not all(map(_is_stop_string, strings)):
        raise ValueError(
            f"`stop` takes up to {MOST_STOP_STRINGS} strings "
            f"of 1 to {MOST_STOP_CHARACTERS} characters"
        )
    return strings


def _is_stop_string(value: Any) -> bool:
    return (
        isinstance(value, str)
        and 0 < len(value) <= MOST_STOP_CHARACTERS
        and not any("\ud800" <= character <= "\udfff" for character in value)
    )


def _biases(biases: Any, vocabulary_size: int) -> dict[int, float]:
    if not biases:
        return {}
    if not isinstance(biases, dict) or not all(
        token.isdecimal() and int(token) < vocabulary_size for token in biases
    ):
        raise ValueError(f"`logit_bias` must map token ids under {vocabulary_size} to numbers")
    return {int(token): _number("logit_bias", bias, -100, 100) for token, bias in biases.items()}
