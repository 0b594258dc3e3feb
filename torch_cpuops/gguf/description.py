"""Everything that a file's headers say about its model, checked before any weight is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .config import Configuration, read_configuration
from .files import naming
from .hadamard import Hadamard, read_hadamard
from .layout import StoredTensor, locate_tensors
from .metadata import Metadata
from .parts import Part
from .sampling_keys import read_sampling
from .vocabulary import end_token_ids, pad_token_id, special_token_id, suppressed_token_ids


@dataclass(frozen=True)
class Description:
    parts: Sequence[Part]
    configuration: Configuration
    tensors: dict[str, StoredTensor]
    hadamard: Hadamard
    token_ids: dict[str, int | list[int] | None]  # as a GenerationConfig takes them
    sampling: dict[str, float]
    metadata: Metadata


def describe(parts: Sequence[Part]) -> Description:
    with naming(parts[0].path):
        metadata = parts[0].header.metadata
        shapes = {entry.name: entry.shape for part in parts for entry in part.header.entries}
        configuration = read_configuration(metadata, shapes)
        tensors: dict[str, StoredTensor] = {}
        for index, part in enumerate(parts):
            with naming(part.path):
                located = locate_tensors(part.header, skip=configuration.is_skipped)
            tensors |= {name: replace(tensor, part=index) for name, tensor in located.items()}
        hadamard = read_hadamard(metadata, tensors, skip=configuration.is_skipped)
        vocabulary_size = configuration.settings["vocab_size"]
        token_ids: dict[str, int | list[int] | None] = {
            "bos_token_id": special_token_id(metadata, "bos", vocabulary_size),
            "eos_token_id": end_token_ids(metadata, vocabulary_size) or None,
            "pad_token_id": pad_token_id(metadata, vocabulary_size),
            "suppress_tokens": suppressed_token_ids(metadata, vocabulary_size) or None,
        }
    sampling = read_sampling(metadata)
    return Description(parts, configuration, tensors, hadamard, token_ids, sampling, metadata)
