"""Everything that a file's header says about its model, checked before any weight is read."""

from dataclasses import dataclass
from typing import BinaryIO

from .config import Architecture, read_architecture
from .hadamard import Hadamard, read_hadamard
from .header import read_header
from .layout import StoredTensor, locate_tensors
from .metadata import Metadata
from .sampling_keys import read_sampling
from .tokenizer import end_token_ids, special_token_id


@dataclass(frozen=True)
class Description:
    architecture: Architecture
    tensors: dict[str, StoredTensor]
    hadamard: Hadamard
    token_ids: dict[str, int | list[int] | None]  # as a GenerationConfig takes them
    sampling: dict[str, float]
    metadata: Metadata


def describe(stream: BinaryIO) -> Description:
    header = read_header(stream)
    metadata = header.metadata
    architecture = read_architecture(header)
    tensors = locate_tensors(header, skip=architecture.is_prediction_tensor)
    hadamard = read_hadamard(metadata, tensors, skip=architecture.is_prediction_tensor)
    vocabulary_size = architecture.settings["vocab_size"]
    token_ids: dict[str, int | list[int] | None] = {
        "bos_token_id": special_token_id(metadata, "bos", vocabulary_size),
        "eos_token_id": end_token_ids(metadata, vocabulary_size) or None,
        "pad_token_id": special_token_id(metadata, "padding", vocabulary_size),
    }
    return Description(
        architecture, tensors, hadamard, token_ids, read_sampling(metadata), metadata
    )
