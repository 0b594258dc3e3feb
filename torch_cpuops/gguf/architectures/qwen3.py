"""Qwen3, whose tensors are only renamed; also as an embedding model and as a reranker."""

from dataclasses import replace

from ..keys import Row, Settings, Source
from ..settings import DECODER
from .common import HEAD, OUTER_NAMES, Architecture
from .pooling import POOLING, RANKING, SCORE, is_pooled, is_ranker


def _require_mode(file: Source, settings: Settings) -> Settings:
    if settings["pooling_mode"] is None:  # The file would pass for a language model.
        raise ValueError("the config's pooling_mode must be 'mean', 'cls' or 'lasttoken'")
    return {}


def _require_labels(file: Source, settings: Settings) -> Settings:
    if len(settings["id2label"]) < 2:
        raise ValueError("a qwen3 reranker's score is a softmax, so it needs two labels or more")
    return {}


ARCHITECTURE = Architecture(name="qwen3", model_type="qwen3", keys=DECODER)
EMBEDDER = replace(
    ARCHITECTURE,
    applies=is_pooled,
    keys=(*DECODER, POOLING, Row((), _require_mode)),
    task="embedding",
    layers="layers",
    outer_names={name.removeprefix("model."): tensor for name, tensor in OUTER_NAMES.items()},
    skipped_prefixes=(HEAD,),
)
RANKER = replace(
    ARCHITECTURE,
    applies=is_ranker,
    keys=(*DECODER, RANKING, Row((), _require_labels)),
    task="ranking",
    outer_names={**OUTER_NAMES, "score.weight": SCORE},
    skipped_prefixes=(HEAD,),
)
