"""Time the ops beside their peers and the machine's limits, and print Markdown tables.

A run of every table on the default kernels and threads becomes this CPU class's result file, from
which the manual's table and the README's chart are made again.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_cpuops.commands.timing import race

from ..activations import gated
from ..delta_rule import backward, forward
from ..measuring import limits, machine
from ..measuring.report import Row, print_table
from ..packed import formats
from ..pq2 import gemm
from . import chart, results, scaling


def machine_limits() -> Iterator[Row]:
    all_ = {"FMA, GFLOPS": limits.fma(), "int8, GOPS": limits.int8(), "read, GB/s": limits.read()}
    times = race({name: limit.run for name, limit in all_.items()})
    yield {name: round(limit.work / times[name].median / 1e9) for name, limit in all_.items()}


TABLES = {
    "limits": machine_limits,
    "silu_and_mul": gated.silu_and_mul,
    "situ_glu": gated.situ_glu,
    "delta_prefill": forward.prefill,
    "delta_decode": forward.decode,
    "delta_backward": backward.delta_rule,
    "gemm": gemm.rows,
    "gemm_cliffs": gemm.cliffs,
    "gemm_streaming": gemm.streaming,
    "mlp": gemm.mlp,
    "packed": formats.beside_peers,
    "formats": formats.each_format,
    "sets": scaling.instruction_sets,
    "tiny": scaling.tiny,
    "threads": scaling.threads,
    "slowed_thread": scaling.slowed_thread,
    "long_inputs": scaling.long_inputs,
}


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("tables", nargs="*", help=f"default: all of {', '.join(TABLES)}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--json", type=Path, help="write the results here instead")
    parser.add_argument("--chart", type=Path, default=results.PAGE.with_name("speedup.svg"))
    args = parser.parse_args(arguments)
    if unknown := [name for name in args.tables if name not in TABLES]:
        parser.error(f"no table named {unknown[0]}; there are {', '.join(TABLES)}")

    is_default = args.threads == torch.get_num_threads() and not os.environ.get("CPUOPS_ISA")
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    run: results.Results = {"machine": machine.describe(), "tables": {}}
    print(", ".join(f"{name}: {value}" for name, value in run["machine"].items()))
    for name in args.tables or TABLES:
        print(f"\n## {name}\n")
        run["tables"][name] = print_table(TABLES[name]())

    if args.json:
        results.save(run, args.json)
    elif is_default and not args.tables:
        results.save(run, results.path_for(run))
        classes = results.load_all()
        results.PAGE.write_text(results.page_with_tables(classes), encoding="utf-8")
        chart.draw(classes, args.chart)
