"""The gated activations beside eager PyTorch and `torch.compile`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

import torch_cpuops as cpuops
from torch_cpuops.commands import workloads
from torch_cpuops.commands.timing import check_agreement, race

from ..measuring import limits
from ..measuring.report import Row, Share, speedup


def _table(ours: Callable[[Tensor], Tensor], eager: Callable[[Tensor], Tensor]) -> Iterator[Row]:
    read = limits.read()
    bandwidth = read.work / race({"read": read.run})["read"].median
    dtypes = {"bf16": torch.bfloat16, "fp32": torch.float32}
    for dtype, rows, width in product(dtypes, (1, 16, 128, 4096), (14336, 14337)):
        x = torch.randn(rows, 2 * width).to(dtypes[dtype])
        torch.compiler.reset()  # code for exactly this shape is the compiler's best
        compiled = torch.compile(eager, dynamic=False)
        forms = {"cpuops": ours, "eager": eager, "torch.compile": compiled}
        for name in ("eager", "torch.compile"):
            check_agreement(name, forms[name](x)[-16:], ours(x)[-16:], 0.01)
        times = race({name: partial(form, x) for name, form in forms.items()})
        moved = 1.5 * x.nbytes / times["cpuops"].median
        yield {
            "dtype": dtype,
            "shape": f"{rows} × {width}",
            **times,
            "speed-up": speedup(*times.values()),
            "traffic / read bandwidth": Share(moved / bandwidth),
        }


def silu_and_mul() -> Iterator[Row]:
    return _table(cpuops.silu_and_mul, workloads.eager_silu_and_mul)


def situ_glu() -> Iterator[Row]:
    return _table(cpuops.situ_glu, workloads.eager_situ_glu)
