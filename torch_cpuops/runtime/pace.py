"""How many rows a step should have beside its answers' own. No result depends on that."""

# What a further row adds to a step of one row, on the dear side: 0.1 to 0.3 on two cores.
_ROW = 0.25
_LONGEST_PAUSE = 5  # steps' time, which leaves a margin under ten
_FEWEST_ROWS, _FIRST_ROWS = 4, 16
_COSTLY_POSITION = 1024  # in a small model, attention doubles a row's time by about here


def paying_chance(answers: int, has_states: bool) -> float:
    """Above it, a drafted token gives more than its row takes from all the answers."""
    cost = 2 * _ROW if has_states else _ROW  # which may have to be computed again
    return cost * answers / (1 + cost * (answers - 1))


class Pace:
    """Times the steps, so that prompts keep answers waiting only for a few steps' time."""

    def __init__(self) -> None:
        self._seconds, self._answer_rows = 0.0, 1  # of a recent step without prompts
        self._rows, self._position = float(_FIRST_ROWS), 0  # of prompts that fit, and how far in

    def prompt_rows(self, position: int) -> int:
        """For a prompt that has come this far. There are none until a step has been timed."""
        dearer = (_COSTLY_POSITION + position) / (_COSTLY_POSITION + self._position)
        return max(int(self._rows / max(dearer, 1)), _FEWEST_ROWS) if self._seconds else 0

    def note(self, seconds: float, answer_rows: int, prompt_rows: int, position: int) -> None:
        if not prompt_rows:
            # It rises slowly, as a step may have been held up.
            self._seconds = min(seconds, 1.25 * self._step(answer_rows) or seconds)
            self._answer_rows = answer_rows
        elif answer_rows and self._seconds:
            fitting = prompt_rows * _LONGEST_PAUSE * self._step(answer_rows) / seconds
            allowed = self.prompt_rows(position)
            # A short chunk that was quick says nothing against longer ones.
            self._rows = fitting if fitting < prompt_rows else max(fitting, allowed)
            self._rows, self._position = min(self._rows, 2 * allowed), position

    def _step(self, rows: int) -> float:
        return self._seconds * min(
            (1 + _ROW * (rows - 1)) / (1 + _ROW * (self._answer_rows - 1)), 1
        )
