"""Every way to run an encoder that the tables compare."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...models.encoder_workloads import Inputs, load, takes_text
from ...models.quantized import DYNAMIC, quantized
from .peers import Contender, peers

OURS, RAGGED, FLOAT = "compiled", "with skip_padding", "float32"
UNGUARDED = "without guards"


def contenders(model: str, cache: Path) -> dict[str, Contender]:
    packed = quantized(dense := load(model), "R8")
    models = {OURS: compiled(model, packed)}
    if takes_text(model):
        models[RAGGED] = compiled(model, packed, options={"skip_padding": True})
        # The second option keeps Dynamo from sharing the first contender's graph, and its guards.
        guards = torch.compiler.skip_guard_on_all_nn_modules_unsafe
        options = {"guard_filter_fn": guards, "skip_padding": False}
        models[UNGUARDED] = compiled(model, packed, options=options)
    models |= {"not compiled": packed, FLOAT: dense, DYNAMIC: quantized(dense, DYNAMIC)}
    return {name: _of_module(each) for name, each in models.items()} | peers(model, cache)


def compiled(model: str, module: Any, backend: str = "cpuops", **options: Any) -> Any:
    """Texts come in any length, so no graph is made for one alone."""
    return torch.compile(module, backend=backend, dynamic=takes_text(model), **options)


def _of_module(module: Any) -> Contender:
    def bind(inputs: Inputs) -> Callable[[], Any]:
        return lambda: module(**inputs).last_hidden_state

    return bind
