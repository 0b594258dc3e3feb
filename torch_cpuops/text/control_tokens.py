"""Tells the control tokens that a chat template writes from text that only spells one.

Before the template runs, one character of each spelling in its inputs gives way to a stand-in.
That keeps lengths and white space, and leaves all other text as it is.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from .reasoning import THINK

_STAND_INS = range(0xA000, 0xA48D)  # Yi syllables: printable, without case, and seldom used


class Disguise:
    def __init__(self, tokenizer: Any, inputs: object) -> None:
        """No stand-in occurs in `inputs`, which is all that the template's text can come from."""
        added = tokenizer.added_tokens_decoder.values()
        self._added = _Finder(token.content for token in added)
        self._controls = {token.content for token in added if token.special}
        # A template can put its own `<` and `>` around an input, or finish what an input begins.
        self._spellings = _Finder(
            token[1:-1] if re.fullmatch(r"<[|｜].+>", token) else token for token in self._controls
        )
        self._beginnings = _Finder(
            token[:length]
            for token in self._controls
            if not token[0].isalnum()
            for length in range(1, len(token))
        )
        self._used = str(inputs)
        self._stand_ins: dict[str, str] = {}

    def hide(self, value: Any, is_answer: bool = False) -> Any:
        if isinstance(value, str):
            return self._hide_text(value, is_answer)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item, is_answer) for key, item in value.items()}
        return [self.hide(item, is_answer) for item in value] if isinstance(value, list) else value

    def split(self, text: str) -> list[str]:
        """The template's output as text, a control token, text and so on, with nothing hidden."""
        pieces, start, end = [], 0, 0
        for at, token in self._added.find(text):
            if at >= end:
                end = at + len(token)
                if token in self._controls:
                    pieces += [self.reveal(text[start:at]), token]
                    start = end
        return [*pieces, self.reveal(text[start:])]

    def reveal(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
            text = text.replace(_escaped(stand_in), _escaped(character))
        return text

    def _hide_text(self, text: str, is_answer: bool) -> str:
        # The model wrote these itself, and templates look for them to drop old reasoning.
        kept = THINK if is_answer else ()
        places = {at for at, found in self._spellings.find(text) if found not in kept}
        places.update(self._beginnings.at_end(text.rstrip()))
        characters = list(text) if places else []
        for at in places:
            if not text[at].isspace():  # which a template may trim
                characters[at] = self._stand_in(text[at])
        return "".join(characters) or text

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            used = self._used
            free = (
                each
                for each in map(chr, _STAND_INS)
                if each not in used and _escaped(each) not in used
            )
            if (stand_in := next(free, None)) is None:
                raise ValueError("the prompt has a control token's spelling that cannot stay text")
            self._used += stand_in
            self._stand_ins[character] = stand_in
        return self._stand_ins[character]


class _Finder:
    """A pattern of a thousand tokens would take longer to compile than a template takes to run."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = set(strings)
        self._lengths = sorted({len(string) for string in self._strings}, reverse=True)
        self._heads = "|".join({re.escape(string[:2]) for string in self._strings}) or "(?!)"

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """The longest string at each place where one starts."""
        for head in re.finditer(f"(?={self._heads})", text):
            candidates = (text[head.start() : head.start() + length] for length in self._lengths)
            if found := next((each for each in candidates if each in self._strings), None):
                yield head.start(), found

    def at_end(self, text: str) -> list[int]:
        return [
            len(text) - n for n in self._lengths if n <= len(text) and text[-n:] in self._strings
        ]


def _escaped(character: str) -> str:
    """As `tojson(ensure_ascii=True)` writes it."""
    return json.dumps(character)[1:-1]
