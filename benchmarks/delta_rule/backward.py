"""The delta rule's forward and backward pass beside transformers' chunked fallback."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import torch_cpuops as cpuops
from torch_cpuops.commands import workloads
from torch_cpuops.commands.timing import check_agreement, race

from ..measuring.memory import peak_growth
from ..measuring.report import Row, Share, speedup


def _fallback(q: Tensor, k: Tensor, *rest: Tensor, **options: bool) -> tuple[Tensor, ...]:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    q, k = (x.repeat_interleave(rest[0].shape[2] // x.shape[2], dim=2) for x in (q, k))
    return inspect.unwrap(torch_chunk_gated_delta_rule)(q, k, *rest, **options)


def _gradients(rule: Callable, inputs: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        return torch.autograd.grad(rule(*inputs, use_qk_l2norm_in_kernel=True)[0], inputs, grad)


def delta_rule() -> Iterator[Row]:
    for tokens, rounds in ((512, 15), (4096, 3)):  # the peer's long call takes half a minute
        inputs = [x.requires_grad_() for x in workloads.delta_rule_inputs(1, tokens, 16, 32)[0]]
        grad = torch.randn_like(inputs[2])
        rules = {"cpuops": cpuops.gated_delta_rule, "transformers": _fallback}
        steps = {name: partial(_gradients, rule, inputs, grad) for name, rule in rules.items()}
        (ours, our_peak), (theirs, their_peak) = map(peak_growth, steps.values())
        for name, a, b in zip(("q", "k", "v", "g", "beta"), ours, theirs, strict=True):
            check_agreement(f"the gradient of {name}", a, b, 0.02)
        times = race(steps, rounds=rounds)
        yield {
            "tokens": tokens,
            **times,
            "speed-up": speedup(*times.values()),
            "peak MB": f"{our_peak / 1e6:.0f} against {their_peak / 1e6:.0f}",
            "memory": Share(our_peak / their_peak),
        }
