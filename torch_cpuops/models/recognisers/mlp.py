"""Gated MLPs: SwiGLU, GeGLU or SiTU between separate or fused projections.

Attribute names play no part. The MLP's own `forward` runs with stubs for its projections, which
shows the ones that it feeds its input to, what it makes of their outputs, and where that goes next.
The replacement calls the same children, as modules, whatever they have become since. Three
plain packed layers become one op.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.dispatch import is_dense_on_cpu
from ..._core.fx import is_traced
from ...activations import silu_and_mul, situ_glu
from ...graph import Activation, NotEquivalent, failure_means, identify_gated, noise
from ...packed import fused_mlp, project
from ..probing import argument_names, is_stateless, own_tensors, settings, twin
from ..replacement import is_overridden
from ..shortcut import Shortcut


@dataclass
class Wiring:
    """The children that read the input, and those that the activation's result passes through."""

    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    # T5 casts to the dtype of the weights that it looks at; any other use of them fails the probe.
    dtype_sources: list[str] = field(default_factory=list)


class GatedMLP(Shortcut):
    def __init__(self, module: nn.Module, wiring: Wiring, activation: Activation) -> None:
        bypassed = [name for name, child in module.named_children() if _is_activation(child)]
        super().__init__(module, str(activation), bypassed)
        self.wiring = wiring
        self.activation = activation
        self.curve = _curve_of(activation)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.curve = _curve_of(self.activation)

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        module, wiring = self.module(), self.wiring
        children = module._modules
        (x,) = (*args, *kwargs.values())
        if not ((is_dense_on_cpu(x) or is_traced(x)) and self.can_bypass(module)):
            return self.stock(*args, **kwargs)
        for name in wiring.dtype_sources:
            weight = children[name].weight
            if not isinstance(weight, Tensor) or weight.dtype is not x.dtype:
                return self.fall_back(*args, **kwargs)
        inputs = [children[name] for name in wiring.inputs]
        outputs = [children[name] for name in wiring.outputs]
        hidden = None
        if len(inputs) == 2:
            gate, up = inputs[::-1] if self.activation.swapped else inputs
            hidden = fused_mlp(x, gate, up, outputs[0], self.curve)
        if hidden is None:
            hidden = outputs[0](self.activation(*project(x, inputs)))
        for layer in outputs[1:]:
            hidden = layer(hidden)
        return hidden


def _curve_of(activation: Activation) -> tuple[str, float, float | None]:
    """The fused op's `activation`, `beta` and `linear_beta`."""
    function, options = activation.function.func, activation.function.keywords
    if function is situ_glu:
        return "situ", options["beta"], options["linear_beta"]
    return "silu" if function is silu_and_mul else f"gelu_{options['approximate']}", 1.0, None


def recognise(module: nn.Module) -> Shortcut | None:
    projections = [name for name, child in module.named_children() if not is_stateless(child)]
    if len(projections) < 2 or isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return None
    try:
        return _recognise_gated(module)
    except NotEquivalent:
        # Most modules with two children are no MLP, and would only clutter the report.
        if _looks_gated(module, projections):
            raise
        return None


def _recognise_gated(module: nn.Module) -> Shortcut:
    if len(argument_names(module)) != 1:
        raise NotEquivalent("its forward takes more than the hidden states")
    if own_tensors(module):
        raise NotEquivalent("it has weights of its own besides its projections")
    if any(is_overridden(child) for child in module.children() if _is_activation(child)):
        raise NotEquivalent("other code has replaced its activation's forward")

    with failure_means("it does more than project, gate and project"):
        wiring, fused = _find_wiring(module)
        activation = identify_gated(lambda a, b: _Trial(module, a, b, fused).run())
        in_eval = identify_gated(lambda a, b: _Trial(module, a, b, fused).run(training=False))
        trial = _Trial(module, noise(1, 2, 4), noise(1, 2, 4), fused)
        trial.run(training=False)
    if activation is None or trial.wiring != wiring or not activation.equals(in_eval):
        raise NotEquivalent(
            "its gate is not plain SwiGLU, GeGLU or SiTU: it clamps, scales or the like"
        )
    return GatedMLP(module, wiring, activation)


def _is_untouched(ones: Tensor) -> bool:
    """The version shows an in-place clamp, which would leave ones as they are."""
    return ones._version == 0 and bool((ones == 1).all())


def _find_wiring(module: nn.Module) -> tuple[Wiring, bool]:
    trial = _Trial(module, noise(1, 2, 4), noise(1, 2, 4), fused=False)
    trial.run()
    return trial.wiring, len(trial.wiring.inputs) == 1


def _is_activation(child: nn.Module) -> bool:
    return is_stateless(child) and not isinstance(child, nn.Dropout | nn.Identity)


def _looks_gated(module: nn.Module, projections: list[str]) -> bool:
    named_so = bool(re.search(r"mlp|glu(?!e)|gatedact", type(module).__name__, re.IGNORECASE))
    return named_so and (len(projections) > 2 or any("gate" in name for name in projections))


class _Trial:
    """One run of an MLP's `forward` in which the input projections give `first` and `second`."""

    def __init__(self, module: nn.Module, first: Tensor, second: Tensor, fused: bool) -> None:
        self.wiring = Wiring()
        self.x = first.new_ones(*first.shape[:-1], 3)
        self.projected = [torch.cat([first, second], dim=-1)] if fused else [first, second]
        self.hidden: Tensor | None = None
        self.latest: Tensor | None = None
        self.mlp = twin(module)
        for name, child in module.named_children():
            if not _is_activation(child):
                self.mlp._modules[name] = _Stub(self, name)

    def run(self, training: bool = True) -> Tensor:
        """Returns what the MLP passed to its first output child."""
        before = settings(self.mlp.train(training))
        result = self.mlp.forward(self.x)
        if settings(self.mlp) != before:
            raise NotEquivalent("its forward records something besides its result")
        untouched = _is_untouched(self.x) and _is_untouched(result)
        if self.hidden is None or result is not self.latest or not untouched:
            raise NotEquivalent("it scales or adds to its input or its output")
        return self.hidden

    def call(self, name: str, x: Tensor) -> Tensor:
        if x is self.x:
            self.wiring.inputs.append(name)
            return self.projected.pop(0).clone()
        if self.hidden is None:
            self.hidden = x
        elif x is not self.latest or not _is_untouched(x):
            raise NotEquivalent("it computes between its output layers")
        self.wiring.outputs.append(name)
        self.latest = torch.ones_like(self.x)
        return self.latest


class _Stub(nn.Module):
    def __init__(self, trial: _Trial, name: str) -> None:
        super().__init__()
        self.trial, self.name = trial, name

    @property
    def weight(self) -> Tensor:
        if self.name not in self.trial.wiring.dtype_sources:
            self.trial.wiring.dtype_sources.append(self.name)
        return self.trial.x.new_empty(0)

    def forward(self, x: Any) -> Tensor:
        return self.trial.call(self.name, x)
