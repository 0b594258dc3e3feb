"""How time and memory behave: each set, tiny calls, threads, an uneven core and long inputs."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

import torch_cpuops as cpuops
from torch_cpuops import pq2
from torch_cpuops.commands import workloads
from torch_cpuops.commands.timing import race

from ..measuring.memory import peak_growth
from ..measuring.report import Ratio, Row, speedup

Call = Callable[[], object]


def _silu(rows: int) -> Call:
    return partial(cpuops.silu_and_mul, torch.randn(rows, 2 * 14336, dtype=torch.bfloat16))


def _delta_rule(tokens: int) -> Call:
    inputs, state = workloads.delta_rule_inputs(1, tokens, 16, 32)
    return partial(cpuops.gated_delta_rule_update, *inputs, state)


def _gemm(rows: int) -> Call:
    packed = pq2.pack(workloads.ternary_blocks(6144, 2048))
    return partial(cpuops.pq2_gemm, torch.randn(rows, 2048, dtype=torch.bfloat16), packed)


OPS = {"silu_and_mul": _silu, "gated_delta_rule_update": _delta_rule, "pq2_gemm": _gemm}


def instruction_sets() -> Iterator[Row]:
    """Every set that this CPU has, the opt-in ones too."""
    ops, chosen = torch.ops.cpuops, cpuops.isa()

    def on(isa: str, call: Call) -> None:
        if cpuops.isa() != isa:  # selecting asks the CPU, which is slow in a virtual machine
            ops._select_isa(isa)
        call()

    sizes = {"silu_and_mul": [128], "gated_delta_rule_update": [512], "pq2_gemm": [1, 16, 512]}
    for name, make in OPS.items():
        for rows in sizes[name]:
            call = make(rows)
            calls = {isa: partial(on, isa, call) for isa in ops._supported_isas(with_opt_in=True)}
            yield {"op": name, "rows": rows, **race(calls, rounds=9)}
    ops._select_isa(chosen)


def tiny() -> Iterator[Row]:
    x, packed = torch.randn(1, 128), pq2.pack(workloads.ternary_blocks(16, 128))
    inputs, state = workloads.delta_rule_inputs(1, 1, 1, 1, size=16)
    calls = [
        partial(cpuops.silu_and_mul, x),
        partial(cpuops.situ_glu, x),
        partial(cpuops.pq2_gemm, x, packed),
        partial(cpuops.gated_delta_rule, *inputs),
        partial(cpuops.gated_delta_rule_update, *inputs, state),
        partial(torch.add, x, x),
    ]
    for name, time in race({call.func.__name__: call for call in calls}, rounds=25).items():
        yield {"function": name, "one call": time}


def threads() -> Iterator[Row]:
    most = torch.get_num_threads()
    counts = sorted({most, *(2**i for i in range(most.bit_length()))})

    def on(count: int, call: Call) -> Call:
        def run() -> object:
            if torch.get_num_threads() != count:
                torch.set_num_threads(count)
            return call()

        return run

    for name, make in OPS.items():
        for rows in (1, 2, 4, 16, 64, 256, 1024):
            call = make(rows)
            times = race({f"threads = {count}": on(count, call) for count in counts})
            one, all_ = times["threads = 1"], times[f"threads = {most}"]
            yield {"op": name, "rows": rows, **times, "speed-up": speedup(all_, one)}


def _spin(core: int) -> None:
    os.sched_setaffinity(0, {core})
    while True:
        pass


@contextmanager
def _one_core_shared() -> Iterator[None]:
    """The calling thread shares its core with a busy process; other threads keep off that core."""
    cores = os.sched_getaffinity(0)
    core = min(cores)

    def pin(caller: set[int], others: set[int]) -> None:
        for task in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):  # a thread may end meanwhile
                os.sched_setaffinity(int(task.name), others)
        os.sched_setaffinity(threading.get_native_id(), caller)

    rival = multiprocessing.get_context("fork").Process(target=_spin, args=(core,), daemon=True)
    rival.start()
    try:
        pin({core}, cores - {core})
        yield
    finally:
        rival.kill()
        pin(cores, cores)


def slowed_thread() -> Iterator[Row]:
    def split(fixed: bool, call: Call) -> None:
        torch.ops.cpuops._use_fixed_split(fixed)
        call()
        torch.ops.cpuops._use_fixed_split(False)

    for name, rows in (
        ("silu_and_mul", 4096),
        ("gated_delta_rule_update", 2048),
        ("pq2_gemm", 1024),
    ):
        call = OPS[name](rows)
        call()  # the pool's threads must exist before they are pinned
        with _one_core_shared():
            times = race({"ours": partial(split, False, call), "fixed": partial(split, True, call)})
        yield {
            "op": name,
            "rows": rows,
            "cpuops": times["ours"],
            "fixed split": times["fixed"],
            "speed-up": speedup(*times.values()),
        }


def _silu_into(rows: int) -> Call:
    return partial(_silu(rows), out=torch.zeros(rows, 14336, dtype=torch.bfloat16))


def long_inputs() -> Iterator[Row]:
    for name, make in {"silu_and_mul with out": _silu_into, **OPS}.items():
        calls = {"512 tokens": make(512), "5120 tokens": make(5120)}
        times = race(calls)
        short, long = times.values()
        row = {"op": name, **times, "time ratio": Ratio(long.median / short.median)}
        for label, call in calls.items():
            result, growth = peak_growth(call)
            row[f"MB beyond the result, {label}"] = round(max(growth - result.nbytes, 0) / 1e6, 1)
        yield row
