"""Guesses an answer's next tokens: those that followed its last few the time before."""

LONGEST_DRAFT = 15
_SHORTEST_MATCH, _LONGEST_SEARCH = 2, 8
# A match of `n` tokens is first expected to go on `n` times in `n + 4`, as if seen so often.
_EVEN_MATCH, _PRIOR_TRIES = 4, 3
_MEMORY = 0.95  # what an outcome still counts after the next


class Drafter:
    """It scores its guess of every token, drafted or not, so it learns its chances at no cost."""

    def __init__(self, prompt: list[int]) -> None:
        self._text = "".join(map(chr, prompt))  # for `rfind`
        self._source = self._matched = 0  # so many tokens before this place are the last ones too
        self._outcomes = [(0.0, 0.0)] * 7  # hits and tries, by `_rank`

    def add(self, token: int) -> None:
        self._text += chr(token)
        if self._matched:
            is_hit, rank = self._text[self._source] == self._text[-1], _rank(self._matched)
            hits, tries = self._outcomes[rank]
            self._outcomes[rank] = _MEMORY * hits + is_hit, _MEMORY * tries + 1
            if is_hit:
                self._source, self._matched = self._source + 1, self._matched + 1
                return
        self._matched = 0
        for length in range(_SHORTEST_MATCH, _LONGEST_SEARCH + 1):
            if (found := self._text.rfind(self._text[-length:], 0, -1)) < 0:
                break
            self._source, self._matched = found + length, length

    def draft(self, least_chance: float) -> list[int]:
        """As many tokens as are all right with at least that chance."""
        tokens: list[int] = []
        chance, period = 1.0, len(self._text) - self._source
        for ahead in range(LONGEST_DRAFT if self._matched else 0):
            matched = self._matched + ahead
            hits, tries = self._outcomes[_rank(matched)]
            prior = matched / (matched + _EVEN_MATCH)
            chance *= (hits + _PRIOR_TRIES * prior) / (tries + _PRIOR_TRIES)
            if chance < least_chance:
                break
            tokens.append(ord(self._text[self._source + ahead % period]))
        return tokens


def _rank(matched: int) -> int:
    return min(matched, 32).bit_length()
