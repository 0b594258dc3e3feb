"""From text, or messages and a template's variables, to tokens that fit the model's context."""

import itertools
from contextlib import closing
from typing import Any, NamedTuple

from .reasoning import reasoning_marks
from .template import Message, Renderer

MOST_CHARACTERS = 1 << 23
_PIECE = 1 << 16  # characters; tokenizing takes some 300 bytes for each


class Prompt(NamedTuple):
    tokens: list[int]
    opens_reasoning: bool = False  # the template has written the answer's `<think>`


def check_size(text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"the prompt is longer than the limit of {MOST_CHARACTERS:,} characters")


def from_text(text: str, tokenizer: Any, context: int) -> Prompt:
    """The user writes the whole prompt, and so its control tokens too."""
    _check_text(text, tokenizer, context)
    tokens = tokenizer.encode(text)
    if tokens[:2] == [tokenizer.bos_token_id] * 2 and _first_tokens(tokenizer):
        del tokens[0]
    return Prompt(_fitted(tokens, context))


def from_messages(
    messages: list[Message], options: dict[str, Any], tokenizer: Any, context: int
) -> Prompt:
    """Only the template writes control tokens."""
    with closing(Renderer(tokenizer)) as renderer:
        return from_rendered(renderer.render(messages, options), tokenizer, context)


def from_rendered(pieces: list[str], tokenizer: Any, context: int) -> Prompt:
    text = "".join(pieces)
    _check_text(text, tokenizer, context)
    controls = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    tokens: list[int] = []
    for index, piece in enumerate(pieces):
        if index % 2:
            tokens.append(tokenizer.convert_tokens_to_ids(piece))
        elif piece:
            _check_text(piece, tokenizer, context, len(tokens), split_special_tokens=True)
            before, after = pieces[max(index - 1, 0) : index], pieces[index + 1 : index + 2]
            tokens += _between(before, piece, after, tokenizer, controls)
    if tokens[: len(first := _first_tokens(tokenizer))] != first:
        tokens = first + tokens
    opens_reasoning = text.rstrip().endswith(reasoning_marks(tokenizer).opening)
    return Prompt(_fitted(tokens, context), opens_reasoning)


def from_tokens(tokens: list[int], context: int) -> Prompt:
    return Prompt(_fitted(tokens, context))


def _between(
    before: list[str], text: str, after: list[str], tokenizer: Any, controls: set[int]
) -> list[int]:
    """The tokens of `text` beside these control tokens, which may take or give it a space."""
    whole = tokenizer.encode("".join([*before, text, *after]), add_special_tokens=False)
    inner = whole[len(before) : len(whole) - len(after)]
    first, last = map(tokenizer.convert_tokens_to_ids, (before, after))
    if whole == first + inner + last and controls.isdisjoint(inner):
        return inner
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


def _first_tokens(tokenizer: Any) -> list[int]:
    """The BOS, if the file has `add_bos_token`."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    return probe["input_ids"][: probe["special_tokens_mask"].index(0)]


def _fitted(tokens: list[int], context: int) -> list[int]:
    if len(tokens) >= context:
        raise ValueError(f"the prompt has {len(tokens)} tokens; the model's context is {context}")
    if not tokens:
        raise ValueError("the prompt is empty")
    return tokens


def _check_text(text: str, tokenizer: Any, context: int, taken: int = 0, **options: bool) -> None:
    """Counts a long text in parts, allowing for the tokens that each cut adds, and stops early."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8: save or send it as UTF-8") from None
    starts = range(0, len(text), _PIECE) if len(text) > _PIECE else ()
    parts = (text[start : start + _PIECE] for start in starts)
    counts = (len(tokenizer.encode(part, **options)) - 64 for part in parts)
    if any(total >= context for total in itertools.accumulate(counts, initial=taken - 64)):
        raise ValueError(f"the prompt has more tokens than the model's context of {context}")
