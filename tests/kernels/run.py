"""Checks the kernels of every instruction set, on an x86-64 Linux machine with AVX2.

Needs Debian's ninja-build, qemu-user and g++-aarch64-linux-gnu, but not torch. CXX picks the native
compiler.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from builds import COMPILERS, ROOT, Build
from commands import CheckFailed, run
from objects import check_objects, check_planted_faults

# For each machine, QEMU's CPU models and the set that each must pick.
EMULATED_CPUS = {
    "x86_64": {"Nehalem": "portable", "Haswell": "avx2"},
    "aarch64": {"cortex-a53": "neon", "neoverse-n1": "neon_dot"},
}

Check = tuple[str, Callable[[], str]]


def checks_as_shipped(machine: str) -> Iterator[Check]:
    qemu = f"qemu-{machine}"
    for tool in (COMPILERS[machine][0], qemu):
        if not shutil.which(tool):
            raise CheckFailed(f"{tool} is missing: apt-get install qemu-user g++-aarch64-linux-gnu")
    build = Build(machine)
    program = build.program()
    for cpu, isa in EMULATED_CPUS[machine].items():
        # QEMU 7.2's F16C conversions flush subnormal halves along with floats. A real CPU's do not.
        options = ["--chosen", isa, *(["--no-flush"] if cpu == "Haswell" else [])]
        if cpu != next(iter(EMULATED_CPUS[machine])):  # which has run the older sets
            options += ["--only", isa]
        yield f"{qemu} as {cpu}", partial(run, qemu, "-cpu", cpu, program, *options)
    yield f"{machine} objects", partial(check_objects, build)
    if machine == "x86_64":
        yield "this CPU", partial(run, program)
        yield "the checks of objects", partial(check_planted_faults, build)


def checks_sanitized() -> Iterator[Check]:
    program = Build("x86_64", sanitized=True).program()
    name = "AddressSanitizer and UBSan, with AVX-512 and AVX-VNNI on emulated intrinsics"
    yield name, partial(run, program, "--emulated")


STAGES = {
    "x86_64": partial(checks_as_shipped, "x86_64"),
    "aarch64": partial(checks_as_shipped, "aarch64"),
    "sanitizers": checks_sanitized,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", action="append", choices=STAGES, help="default: all")
    parser.add_argument("--without", choices=STAGES, help="a stage to leave out")
    arguments = parser.parse_args()
    stages = [stage for stage in arguments.stage or STAGES if stage != arguments.without]
    os.chdir(ROOT)
    try:
        # A stage's checks run while the next one compiles.
        with ThreadPoolExecutor(2) as pool:
            results = [(name, pool.submit(check)) for s in stages for name, check in STAGES[s]()]
            for name, result in results:
                print(f"== {name}", flush=True)
                for line in result.result().splitlines():
                    if "TCG doesn't support requested feature" not in line:
                        print(line)
    except (CheckFailed, subprocess.CalledProcessError) as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    main()
