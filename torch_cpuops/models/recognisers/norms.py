"""RMSNorm modules: plain, zero-centred, and gated after the norm."""

import itertools
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.dispatch import is_dense_on_cpu
from ...graph import NotEquivalent, close, failure_means, noise, same_gradients
from ...norm import rms_norm
from ..probing import argument_names, own_tensors, twin
from ..shortcut import Shortcut


@dataclass(frozen=True)
class Form:
    eps_attribute: str
    zero_centered: bool
    gate_activation: str | None

    def apply(
        self, module: nn.Module, weight: Tensor, x: Tensor, gate: Tensor | None = None
    ) -> Tensor:
        return rms_norm(
            x,
            weight,
            eps=getattr(module, self.eps_attribute),
            zero_centered=self.zero_centered,
            gate=gate,
            gate_activation=self.gate_activation or "silu",
        )

    def __str__(self) -> str:
        centred = ", zero-centred" if self.zero_centered else ""
        gated = f", gated by {self.gate_activation}" if self.gate_activation else ""
        return f"rms_norm{centred}{gated}"


class KernelNorm(Shortcut):
    def __init__(self, module: nn.Module, form: Form, mixes_dtypes: bool) -> None:
        super().__init__(module, str(form))
        self.form = form
        self.arity = 2 if form.gate_activation else 1
        self.mixes_dtypes = mixes_dtypes
        self.settings = [each for each in self.settings if each[1] != form.eps_attribute]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        module = self.module()
        weight = module._parameters.get("weight")
        if (
            weight is not None
            and len(args) == self.arity
            and not kwargs
            and self._fits(weight, *args)
            and self.can_bypass(module)
        ):
            return self.form.apply(module, weight, *args)
        return self.fall_back(*args, **kwargs)

    def _fits(self, weight: Tensor, x: Tensor, gate: Tensor | None = None) -> bool:
        if not is_dense_on_cpu(x) or x.dim() == 0 or x.size(-1) != weight.size(0):
            return False
        if self.arity == 2 and (
            not is_dense_on_cpu(gate) or gate.dtype is not x.dtype or gate.shape != x.shape
        ):
            return False
        return self.mixes_dtypes or x.dtype is weight.dtype


def recognise(module: nn.Module) -> Shortcut | None:
    # A name only nominates a module; its values decide. T5 calls its RMSNorm a LayerNorm.
    name = type(module).__name__.lower()
    if "norm" not in name or module._parameters.get("weight") is None:
        return None
    try:
        return _recognise_rms(module)
    except NotEquivalent:
        if "rms" in name:
            raise
        return None


def _recognise_rms(module: nn.Module) -> Shortcut:
    weight: Tensor = module.get_parameter("weight")
    if own_tensors(module) != ["weight"] or weight.dim() != 1 or module._modules:
        raise NotEquivalent("it has more than one weight per channel")
    arity = len(argument_names(module))
    stock = twin(module)

    def run_stock(weight: Tensor, *inputs: Tensor) -> Tensor:
        stock._parameters["weight"] = weight
        return stock.forward(*(tensor.clone() for tensor in inputs))

    with failure_means("it does not run as a norm over the last axis"):
        weight, inputs = 3 * noise(len(weight)), _inputs(len(weight))[:arity]
        form = _identify(module, run_stock(weight, *inputs), weight, inputs)
        if form is None or not same_gradients(
            run_stock, partial(form.apply, module), [weight, *inputs]
        ):
            raise NotEquivalent(
                "its values are not rms_norm's: it groups, gates first or has no set eps"
            )

        def keeps(dtype: torch.dtype, weight_dtype: torch.dtype) -> bool:
            return run_stock(weight.to(weight_dtype), *(x.to(dtype) for x in inputs)).dtype is dtype

        if not keeps(torch.bfloat16, torch.bfloat16):
            raise NotEquivalent("it widens its result")
        # With a weight of another dtype, Gemma's norm returns the input's and Llama's promotes.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `nn.RMSNorm` warns that this is slow
            pairs = itertools.permutations([torch.bfloat16, torch.float32])
            mixes_dtypes = all(keeps(*pair) for pair in pairs)
    return KernelNorm(module, form, mixes_dtypes)


def _inputs(width: int) -> list[Tensor]:
    """Rows with a mean, from so small that epsilon dominates to beyond any clamp, and gates."""
    scales = torch.tensor([1e-7, 1e-4, 1e-3, 0.1, 1.0, 1e6], dtype=torch.float32).view(1, 2, 3, 1)
    x = (noise(1, 2, 3, width) + 1) * scales
    gate = 3 * noise(1, 2, 3, width)
    gate[0, 1, -1] *= 1e4
    return [x, gate]


def _identify(
    module: nn.Module, actual: Tensor, weight: Tensor, inputs: list[Tensor]
) -> Form | None:
    epsilons = [
        name for name, value in vars(module).items() if "eps" in name and type(value) is float
    ]
    gates = ("silu", "sigmoid") if len(inputs) == 2 else (None,)
    for form in itertools.starmap(Form, itertools.product(epsilons, (False, True), gates)):
        if close(actual, form.apply(module, weight, *inputs)):
            return form
    return None
