"""Turns a file's metadata into its architecture and the arguments of a config, and back."""

from dataclasses import dataclass, replace
from typing import Any

from .._core.text import quoted
from .architectures import ARCHITECTURES, EMBEDDING, HEAD, Architecture
from .header import MAX_ARRAY_ELEMENTS
from .keys import Settings, Shapes, Source
from .metadata import Metadata
from .settings import MAX_LAYERS


@dataclass(frozen=True)
class Configuration:
    architecture: Architecture
    settings: Settings
    skipped_prefixes: tuple[str, ...]

    def is_skipped(self, name: str) -> bool:
        """Layers for multi-token prediction and vision towers are not loaded."""
        return name.startswith(self.skipped_prefixes)


def read_configuration(
    metadata: Metadata, shapes: Shapes, table: Architecture | None = None
) -> Configuration:
    _check_quantization_version(metadata)
    names = tuple(dict.fromkeys(each.name for each in ARCHITECTURES))
    file = Source(metadata.choice("general.architecture", names), metadata, shapes)
    architecture = table or next(
        t for t in ARCHITECTURES if t.name == file.name and t.applies(file)
    )
    file = replace(file, claimed={key for row in architecture.keys for key in row.names})
    blocks = file.integer("block_count", 1, MAX_LAYERS)
    layers = blocks - file.integer("nextn_predict_layers", 0, blocks - 1, default=0)
    settings = {
        "num_hidden_layers": layers,
        "vocab_size": _vocabulary_size(metadata, shapes),
        "tie_word_embeddings": HEAD not in shapes,
    }
    for row in architecture.keys:
        settings |= row.read(file, settings)
    prediction_prefixes = tuple(f"blk.{layer}." for layer in range(layers, blocks))
    unused = architecture.skipped_prefixes + architecture.unused_tensors(settings)
    return Configuration(architecture, settings, prediction_prefixes + unused)


def configuration_metadata(architecture: Architecture, config: Any) -> Metadata:
    keys = {"block_count": config.num_hidden_layers}
    for row in architecture.keys:
        keys |= row.write(config)
    named = {
        key if key.startswith("tokenizer.") else f"{architecture.name}.{key}": value
        for key, value in keys.items()
    }
    return Metadata({"general.architecture": architecture.name, **named})


def _check_quantization_version(metadata: Metadata) -> None:
    version = metadata.get("general.quantization_version", 2)
    if type(version) not in (int, float):
        raise ValueError(
            f"key 'general.quantization_version' is {quoted(version)}, not a number: "
            "such files put each block's scale last, which is not supported"
        )


def _vocabulary_size(metadata: Metadata, shapes: Shapes) -> int:
    if tokens := metadata.array("tokenizer.ggml.tokens", str, default=[]):
        return len(tokens)
    if EMBEDDING not in shapes:
        raise ValueError(f"tensor '{EMBEDDING}' is missing")
    rows = shapes[EMBEDDING][0]
    if not 1 <= rows <= MAX_ARRAY_ELEMENTS:
        raise ValueError(
            f"tensor '{EMBEDDING}' has {rows} rows; expected 1 to {MAX_ARRAY_ELEMENTS}"
        )
    return rows
