"""Tells the control tokens that a chat template writes from text that only spells one.

Before the template runs, one character of each spelling in its inputs gives way to a stand-in.
That keeps lengths and white space, and leaves all other text as it is.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from .terminal import REASONING_MARKS

_STAND_INS = range(0xA000, 0xA48D)  # Yi syllables: printable, without case, and seldom used


class Disguise:
    def __init__(self, tokenizer: Any, inputs: object) -> None:
        """No stand-in occurs in `inputs`, which is all that the template's text can come from."""
        added = tokenizer.added_tokens_decoder.values()
        self._added = _any_of(token.content for token in added)
        self._controls = {token.content for token in added if token.special}
        self._spellings = _spellings(self._controls)
        # These the model wrote itself, and templates look for them to drop old reasoning.
        self._spellings_in_answers = _spellings(self._controls - set(REASONING_MARKS))
        self._used = str(inputs)
        self._stand_ins: dict[str, str] = {}

    def hide(self, value: Any, is_answer: bool = False) -> Any:
        if isinstance(value, str):
            spellings = self._spellings_in_answers if is_answer else self._spellings
            return spellings.sub(lambda found: self._stand_in(found[0]), value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item, is_answer) for key, item in value.items()}
        return [self.hide(item, is_answer) for item in value] if isinstance(value, list) else value

    def split(self, text: str) -> list[str]:
        """The template's output as text, a control token, text and so on, with nothing hidden."""
        pieces, start = [], 0
        for found in re.finditer(self._added, text):
            if found[0] in self._controls:
                pieces += [self.reveal(text[start : found.start()]), found[0]]
                start = found.end()
        return [*pieces, self.reveal(text[start:])]

    def reveal(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
            text = text.replace(_escaped(stand_in), _escaped(character))
        return text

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


def _spellings(tokens: set[str]) -> re.Pattern[str]:
    """Matches a spelling's first character, also of one that the template's own text completes."""
    whole = {token[1:-1] if re.fullmatch(r"<[|｜].+>", token) else token for token in tokens}
    starts = {
        token[:length]
        for token in tokens
        if not token[0].isalnum()
        for length in range(1, len(token))
    }
    initials = _any_of({each[0] for each in whole | starts})  # which spares most places the rest
    return re.compile(rf"(?={initials})(?={_any_of(whole)}|(?:{_any_of(starts)})\s*\Z)\S")


def _any_of(strings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"


def _escaped(character: str) -> str:
    """As `tojson(ensure_ascii=True)` writes it."""
    return json.dumps(character)[1:-1]
