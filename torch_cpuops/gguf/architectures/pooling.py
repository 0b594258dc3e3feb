"""The keys of models that give a vector for a text, or a score for a pair of texts."""

from typing import Any

from ..._core.text import quoted
from ..keys import Row, Settings, Source
from ..settings import POOLING_KEY

SCORE = "cls.output.weight"
_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # as sentence-transformers names them
_UNSET, _RANK = (0, -1), 4
_LABELS = "classifier.output_labels"


def is_pooled(file: Source) -> bool:
    return file.get(POOLING_KEY, 0) not in _UNSET


def is_ranker(file: Source) -> bool:
    return SCORE in file.tensors or file.get(POOLING_KEY) == _RANK


def _read_mode(file: Source, settings: Settings) -> Settings:
    mode = _MODES.get(file.integer(POOLING_KEY, -1, max(_MODES), default=0))
    return {"pooling_mode": mode, "tie_word_embeddings": False}


def _write_mode(config: Any) -> dict[str, Any]:
    mode = getattr(config, "pooling_mode", None)
    numbers = [number for number, name in _MODES.items() if name == mode]
    return {POOLING_KEY: numbers[0]} if numbers else {}


def _read_labels(file: Source, settings: Settings) -> Settings:
    if (pooling := file.get(POOLING_KEY, _RANK)) not in (*_UNSET, _RANK):
        raise ValueError(
            f"key '{file.key(POOLING_KEY)}' is {quoted(pooling)}; with '{SCORE}', expected {_RANK}"
        )
    file.metadata.refuse_unknown(file.key("classifier."), {file.key(_LABELS)})
    labels = file.metadata.array(file.key(_LABELS), str, default=[]) or ["LABEL_0"]
    return {"id2label": dict(enumerate(labels)), "tie_word_embeddings": False}


def _write_labels(config: Any) -> dict[str, Any]:
    return {POOLING_KEY: _RANK, _LABELS: [label for _, label in sorted(config.id2label.items())]}


POOLING = Row((POOLING_KEY,), _read_mode, _write_mode)
RANKING = Row((POOLING_KEY, _LABELS), _read_labels, _write_labels)
