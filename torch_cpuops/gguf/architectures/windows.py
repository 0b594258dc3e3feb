"""The keys of models in which only some layers see the whole context."""

from typing import Any

from ..keys import Row, Settings, Source
from ..metadata import MAX_INT32
from ..settings import MAX_LAYERS, WINDOW_KEY

SLIDING, FULL = "sliding_attention", "full_attention"
PATTERN_KEY = "attention.sliding_window_pattern"
SLIDING_BASE_KEY = "rope.freq_base_swa"


def windows(period: int | None) -> Row:
    """Unless the file says otherwise, each `period`-th layer has no window."""

    def read(file: Source, settings: Settings) -> Settings:
        layers = settings["num_hidden_layers"]
        window = file.integer(WINDOW_KEY, 0, MAX_INT32, default=0)
        if not window:
            slides = layers * [False]
        elif period is None or isinstance(file.get(PATTERN_KEY), list):
            slides = [bool(flag) for flag in file.per_layer(PATTERN_KEY, layers)]
        else:
            slides = _pattern(file.integer(PATTERN_KEY, 0, MAX_LAYERS, default=period), layers)
        return {
            "sliding_window": window or settings["max_position_embeddings"],
            "layer_types": [SLIDING if flag else FULL for flag in slides],
        }

    def write(config: Any) -> dict[str, Any]:
        slides = [kind == SLIDING for kind in config.layer_types]
        if not any(slides):
            return {}  # llama.cpp aborts on a window that no layer has.
        is_usual = period is not None and slides == _pattern(period, len(slides))
        window = config.sliding_window or config.max_position_embeddings
        return {WINDOW_KEY: window} | ({} if is_usual else {PATTERN_KEY: slides})

    return Row((WINDOW_KEY, PATTERN_KEY), read, write)


def _pattern(period: int, layers: int) -> list[bool]:
    return [period == 0 or (layer + 1) % period != 0 for layer in range(layers)]
