"""Time the ops beside their peers and the machine's limits, and print Markdown tables."""

import argparse
import json
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import onnxruntime
import torch

import torch_cpuops as cpuops
from torch_cpuops._timing import race

from . import activations, backward, chart, delta_rule, gemm, limits, scaling
from .report import Row, print_table


def machine_limits() -> Iterator[Row]:
    all_ = {"FMA, GFLOPS": limits.fma(), "int8, GOPS": limits.int8(), "read, GB/s": limits.read()}
    times = race({name: limit.run for name, limit in all_.items()})
    yield {name: round(limit.work / times[name].median / 1e9) for name, limit in all_.items()}


TABLES = {
    "limits": machine_limits,
    "silu_and_mul": activations.silu_and_mul,
    "situ_glu": activations.situ_glu,
    "delta_prefill": delta_rule.prefill,
    "delta_decode": delta_rule.decode,
    "delta_backward": backward.delta_rule,
    "gemm": gemm.rows,
    "gemm_cliffs": gemm.cliffs,
    "gemm_streaming": gemm.streaming,
    "mlp": gemm.mlp,
    "tiny": scaling.tiny,
    "threads": scaling.threads,
    "slowed_thread": scaling.slowed_thread,
    "long_inputs": scaling.long_inputs,
}


def describe_machine() -> Row:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": names[0] if names else platform.machine(),
        "isa": cpuops.isa(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "ATen kernels": torch.backends.cpu.get_cpu_capability(),
        "onnxruntime": onnxruntime.__version__,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"default: all of {', '.join(TABLES)}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"))
    parser.add_argument("--chart", type=Path, default=Path("docs/speedup.svg"))
    args = parser.parse_args()
    if unknown := [name for name in args.tables if name not in TABLES]:
        parser.error(f"no table named {unknown[0]}; there are {', '.join(TABLES)}")

    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    results: Row = {"machine": describe_machine(), "tables": {}}
    if args.tables and args.json.exists():  # a run of some tables keeps this machine's others
        earlier = json.loads(args.json.read_text())
        results = earlier if earlier["machine"] == results["machine"] else results
    print(", ".join(f"{name}: {value}" for name, value in results["machine"].items()))
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for name in args.tables or TABLES:
        print(f"\n## {name}\n")
        results["tables"][name] = print_table(TABLES[name]())
        args.json.write_text(json.dumps(results, indent=1, ensure_ascii=False))
    if chart.can_draw(results):
        chart.draw(results, args.chart)


if __name__ == "__main__":
    main()
