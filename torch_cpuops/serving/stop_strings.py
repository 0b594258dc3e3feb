"""Ends an answer before a stop string."""


class StopFilter:
    def __init__(self, strings: list[str]) -> None:
        self._stops, self._held = strings, ""
        self.has_stopped = False

    def add(self, text: str) -> str:
        """The text that can no longer be part of a stop string."""
        if not self._stops:
            return text
        text = self._held + text
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self._held, self.has_stopped = "", True
            return text[: min(starts)]
        cut = min(_open_start(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def _open_start(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that could still become `stop`."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
