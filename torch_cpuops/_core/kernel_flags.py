"""How the torch-free code is compiled, for setup.py and the checks that build it without torch.

They load this file by its path, so it imports nothing from the package.
"""

import json
import platform
import sys
from pathlib import Path
from typing import NamedTuple

# Apple's compiler builds for either processor, and its default need not be this process's.
PROCESSOR = ["-arch", platform.machine()] if sys.platform == "darwin" else []
COMMON = [*PROCESSOR, "-std=c++20", "-fPIC", "-g0", "-DNDEBUG", "-fvisibility=hidden", "-Wall"]
# Only the kernels' explicit fma() may fuse, or a loop's body and its tail could round differently.
KERNELS = [*COMMON, "-O3", "-fno-wrapv", "-ffp-contract=off", "-fno-math-errno", "-Wextra"]


class Target(NamedTuple):
    flags: list[str]  # after KERNELS
    sources: list[Path]


def targets(csrc: Path, machine: str) -> dict[str, Target]:
    """The instruction sets that a library for this kind of machine holds."""
    machine = {"arm64": "aarch64", "amd64": "x86_64"}.get(machine.lower(), machine.lower())
    table = json.loads((csrc / "isa/targets.json").read_text())
    return {
        isa: Target(
            [f"-DCPUOPS_ISA={isa}", *row["flags"].split()],
            sorted(
                p for name in row.get("only", ["**/*.cpp"]) for p in csrc.glob(f"kernels/{name}")
            ),
        )
        for isa, row in (table["any"] | table.get(machine, {})).items()
    }


def baseline_sources(csrc: Path) -> list[Path]:
    """Those that are compiled once, for every CPU."""
    return sorted([*csrc.glob("isa/*.cpp"), *csrc.glob("plans/**/*.cpp")])
