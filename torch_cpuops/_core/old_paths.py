"""Keeps modules that have moved importable, for programs and pickles of earlier releases."""

import importlib
import sys
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_ROOT = "torch_cpuops."
_PATCH_MODULES = (
    *("activations", "delta_net", "experts", "gates", "linear", "mlp", "norms"),
    *("packed_groups", "packing", "report"),
)
_FUSED_MODULES = ("fused_attention", "fused_delta_net", "fusion")

# Each old module, and those that now hold its names.
MOVED = {
    "cli": ["commands.cli"],
    "custom_op": ["_core.custom_op"],
    "delta_rule.net_step": ["delta_rule.functions"],
    "gguf.decoding": ["transformers.generation.streaming"],
    "gguf.growing_cache": ["transformers.generation.caches"],
    "gguf.qwen35": ["transformers.value_heads", "gguf.architectures.qwen35"],
    "gguf.stepper": ["transformers.generation.streaming"],
    "gguf.text": ["_core.text", "commands.terminal"],
    "gguf.value_heads": ["transformers.value_heads"],
    "pq2.embedding": ["pq2.layers"],
    "pq2.linear": ["pq2.layers", "packed.linear"],
    "pq2.mlp": ["pq2.layers"],
    "pq2.module": ["packed.module"],
    "pq2.rotation": ["packed.rotation"],
    **{f"gguf.{name}": [f"transformers.{name}"] for name in _FUSED_MODULES},
    **{f"transformers._{name}": [f"transformers.{name}"] for name in _PATCH_MODULES},
}
_OLD_NAMES = {"KernelActivation": "NativeActivation", "KernelNorm": "NativeNorm"}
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
        is_moved = name.startswith(_ROOT) and name.removeprefix(_ROOT) in MOVED
        return ModuleSpec(name, self) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        paths = MOVED[module.__name__.removeprefix(_ROOT)]
        homes = [importlib.import_module(_ROOT + path) for path in paths]
        module.__file__ = homes[0].__file__  # where `inspect` looks for a pinned class
        for home in homes:
            for name, value in vars(home).items():
                if not name.startswith("__"):
                    setattr(module, _OLD_NAMES.get(name, name), value)


def _moved_module(package: str, name: str) -> ModuleType:
    if f"{package}.{name}".removeprefix(_ROOT) not in MOVED:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


def restore() -> None:
    """Called once the whole package is imported."""
    sys.meta_path.append(_Finder())
    for package in {(_ROOT + path).rpartition(".")[0] for path in MOVED}:
        vars(importlib.import_module(package))["__getattr__"] = partial(_moved_module, package)
    for name, path in _PINNED.items():
        getattr(importlib.import_module(_ROOT + path), name).__module__ = _ROOT + path
