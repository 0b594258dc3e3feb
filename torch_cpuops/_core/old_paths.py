"""Keeps what stored pickles name importable after it has moved or gone."""

import importlib
import pkgutil
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_ROOT = "torch_cpuops."
# The patch's modules, which were in `transformers`, at first with a leading underscore.
_PATCH_MODULES = {
    "activations": "models.recognisers.activations",
    "delta_net": "transformers.layers.delta_net",
    "experts": "transformers.layers.experts",
    "fused_attention": "models.replacement",
    "fused_delta_net": "transformers.layers.delta_net",
    "gated_projection": "models.recognisers.gated_projection",
    "gates": "graph.gates",
    "linear": "models.recognisers.linear",
    "mlp": "models.recognisers.mlp",
    "norms": "models.recognisers.norms",
    "packed_groups": "transformers.layers.packed_sequences",
    "packing": "transformers.registration",
    "report": "models.report",
    "sdpa": "transformers.layers.sdpa",
    "value_heads": "models.value_heads",
}

# Each old module, and the one that now holds its names.
_MOVED = {
    "gguf.fused_attention": "models.replacement",
    "gguf.fused_delta_net": "transformers.layers.delta_net",
    "gguf.qwen35": "models.value_heads",
    "packed.counting": "transformers.registration",
    "pq2.embedding": "pq2.layers",
    "pq2.linear": "pq2.layers",
    "pq2.mlp": "pq2.layers",
    "pq2.rotation": "packed.rotation",
    "transformers.saving.manifest": "models.stored.manifest",
    **{
        f"transformers.{mark}{old}": new
        for old, new in _PATCH_MODULES.items()
        for mark in ("", "_")
    },
}
_RENAMED = {
    "FusedAttention": "Replacement",
    "FusedDeltaNet": "DeltaNet",
    "NativeActivation": "KernelActivation",
    "NativeNorm": "KernelNorm",
    "PackedGroups": "PackedSequences",
    "_separate_sequences": "retired",
    "num_parameters": "retired",
}
# `torch.load(weights_only=True)` imports nothing: it knows an allowed class by its `__module__`.
_PINNED = {
    "CausalConv1d": "conv",
    "GatedDeltaRule": "delta_rule",
    "PQ2Embedding": "pq2.embedding",
    "PQ2Linear": "pq2.linear",
    "PQ2MLP": "pq2.mlp",
    "RMSNorm": "norm",
    "Rotation": "pq2.rotation",
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        is_moved = name.startswith(_ROOT) and name.removeprefix(_ROOT) in _MOVED
        return ModuleSpec(name, self) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_ROOT + _MOVED[module.__name__.removeprefix(_ROOT)])
        module.__file__ = home.__file__  # where `inspect` looks for a pinned class
        vars(module)["__getattr__"] = lambda name: getattr(home, _RENAMED.get(name) or name)


def restore() -> None:
    """Called once the whole package is imported."""
    sys.meta_path.append(_Finder())
    for name, path in _PINNED.items():
        pkgutil.resolve_name(f"{_ROOT}{path}:{name}").__module__ = _ROOT + path
