"""Keeps modules that have moved importable, for programs and pickles of earlier releases."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_ROOT = "torch_cpuops."
_PATCH_MODULES = (
    *("activations", "delta_net", "experts", "gates", "linear", "mlp", "norms"),
    *("packed_groups", "packing", "report"),
)
_DECODER_MODULES = (
    *("decoding", "fused_attention", "fused_delta_net", "fusion", "growing_cache", "stepper"),
)

# Each old module, and those that now hold its names.
MOVED = {
    "cli": ["commands.cli"],
    "custom_op": ["_core.custom_op"],
    "delta_rule.net_step": ["delta_rule.functions"],
    "gguf.qwen35": ["gguf.value_heads", "gguf.architectures.qwen35"],
    "gguf.text": ["_core.text", "commands.terminal"],
    "pq2.embedding": ["pq2.layers"],
    "pq2.linear": ["pq2.layers", "packed.linear"],
    "pq2.mlp": ["pq2.layers"],
    "pq2.module": ["packed.module"],
    "pq2.rotation": ["packed.rotation"],
    **{f"gguf.{name}": [f"transformers.{name}"] for name in _DECODER_MODULES},
    **{f"transformers._{name}": [f"transformers.{name}"] for name in _PATCH_MODULES},
}
_OLD_NAMES = {"KernelActivation": "NativeActivation", "KernelNorm": "NativeNorm"}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        is_moved = name.startswith(_ROOT) and name.removeprefix(_ROOT) in MOVED
        return ModuleSpec(name, self) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__.removeprefix(_ROOT)]:
            for name, value in vars(importlib.import_module(_ROOT + home)).items():
                if not name.startswith("__"):
                    setattr(module, _OLD_NAMES.get(name, name), value)


sys.meta_path.append(_Finder())
