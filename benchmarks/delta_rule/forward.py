"""The gated delta rule beside ONNX Runtime and eager PyTorch."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

import torch_cpuops as cpuops
from torch_cpuops.commands import workloads
from torch_cpuops.commands.timing import check_agreement, race

from ..measuring import limits, peers
from ..measuring.report import Ratio, Row, Share, speedup

VALUE_HEADS = (16, 32, 48)
COPYING = f"{peers.NAME}, new state"


def _time_major(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def prefill() -> Iterator[Row]:
    peak = limits.fma()
    for tokens, heads in product((64, 512, 2048), VALUE_HEADS):
        inputs, state = workloads.delta_rule_inputs(1, tokens, 16, heads)
        q, k, v, g, beta = inputs
        rule = partial(cpuops.gated_delta_rule, initial_state=state, output_final_state=True)
        contenders = {
            "cpuops": partial(rule, *inputs),
            peers.NAME: peers.linear_attention(inputs, state),
            "eager": partial(workloads.eager_chunked_delta_rule, inputs, state),
            "time-major": partial(rule, *map(_time_major, (q, k, v)), g, beta),
        }
        for name, run in contenders.items():
            for theirs, ours in zip(run(), rule(*inputs), strict=True):
                check_agreement(name, torch.as_tensor(theirs).view(ours.shape), ours, 0.005)
        contenders["strong decay"] = partial(rule, q, k, v, 400 * g, beta)
        times = race({**contenders, "peak": peak.run}, rounds=9)
        ours = times["cpuops"]
        flops = 6 * tokens * heads * 128 * 128 / ours.median
        yield {
            "shape": f"{tokens} tokens, 16/{heads}",
            **{name: times[name] for name in ("cpuops", peers.NAME, "eager")},
            "speed-up": speedup(ours, times[peers.NAME]),
            "of FMA peak": Share(flops * times["peak"].median / peak.work),
            "time-major": Ratio(times["time-major"].median / ours.median),
            "strong decay": Ratio(times["strong decay"].median / ours.median),
        }


def decode() -> Iterator[Row]:
    read = limits.read()
    for batch, heads in product((1, 16), VALUE_HEADS):
        inputs, state = workloads.delta_rule_inputs(batch, 1, 16, heads)
        contenders = {
            peers.NAME: peers.linear_attention(inputs, state, in_place=True),
            COPYING: peers.linear_attention(inputs, state),
            "eager": partial(workloads.eager_delta_rule, inputs, state.clone()),
        }
        update = partial(cpuops.gated_delta_rule_update, *inputs, state)
        out = update()
        for name, run in contenders.items():
            for theirs, ours in zip(run(), (out, state), strict=True):
                check_agreement(name, torch.as_tensor(theirs).view(ours.shape), ours, 0.005)
        times = race({"cpuops": update, **contenders, "read": read.run})
        bandwidth = read.work / times.pop("read").median
        yield {
            "shape": f"batch {batch}, 16/{heads}",
            **times,
            "speed-up": speedup(times["cpuops"], times[peers.NAME]),
            "traffic / read bandwidth": Share(
                2 * state.nbytes / times["cpuops"].median / bandwidth
            ),
        }
