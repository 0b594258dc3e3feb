"""Compiles the kernels of every instruction set and links them with the program in this folder.

Paths are relative to the project's root, as setup.py's are.
"""

from __future__ import annotations

import runpy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
HERE = Path("tests/kernels")
CSRC = Path("csrc")
OUTPUT = Path("build/check-kernels")

# By their paths, since the package would need torch.
build_steps, kernel_flags = (
    SimpleNamespace(**runpy.run_path(str(ROOT / "torch_cpuops/_core" / name)))
    for name in ("build_steps.py", "kernel_flags.py")
)

COMPILERS = {"x86_64": build_steps.native_compiler(), "aarch64": ["aarch64-linux-gnu-g++"]}
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
# ASan's checks as calls: inlined into the unrolled kernels, they double the compile time.
OUTLINED = "--param=asan-instrumentation-with-call-threshold=0"
# Under the sanitizers, optimizing these takes far longer than it saves in the run.
UNOPTIMIZED = [CSRC / "kernels/linear/int8.cpp"]


@dataclass(frozen=True)
class Build:
    machine: str
    sanitized: bool = False  # with all that goes beyond AVX2 on emulated intrinsics

    @property
    def targets(self) -> dict[str, Any]:
        return kernel_flags.targets(CSRC, self.machine)

    @property
    def folder(self) -> Path:
        return OUTPUT / ("sanitized" if self.sanitized else self.machine)

    def command(self, flags: list[str]) -> list[str]:
        return [*COMPILERS[self.machine], *kernel_flags.KERNELS, *flags]

    def compiling(self, sources: list[Path], name: str, flags: list[str]) -> list[Any]:
        steps = []
        for source in sources:
            level = "-O0" if source in UNOPTIMIZED else "-Og"
            added = [*SANITIZERS, OUTLINED, level, "-g1"] if self.sanitized else []
            command = self.command([*flags, *added])
            steps += build_steps.compiling(command, [source], self.folder / name)
        return steps

    def emulating(self, isa: str) -> list[str]:
        """Flags for AVX2, with the set's feature macros defined after the real <immintrin.h>."""
        flags = self.targets[isa].flags
        avx2 = [flag for flag in self.targets["avx2"].flags if flag.startswith("-m")]
        added = [flag for flag in flags if flag.startswith("-m") and flag not in avx2]
        macros = "".join(f"#define __{flag.removeprefix('-m').upper()}__ 1\n" for flag in added)
        header, text = self.folder / f"{isa}-features.h", f"#include <immintrin.h>\n{macros}"
        if not header.exists() or header.read_text() != text:  # ninja goes by the date
            header.parent.mkdir(parents=True, exist_ok=True)
            header.write_text(text)
        defines = [flag for flag in flags if flag.startswith("-D")]
        return [*avx2, "-Wno-psabi", *defines, f"-I{HERE / 'emulated'}", "-include", str(header)]

    def kernels(self, isa: str) -> list[Any]:
        target = self.targets[isa]
        flags = self.emulating(isa) if self.sanitized and isa != "portable" else target.flags
        return self.compiling(target.sources, isa, flags)

    def program(self) -> Path:
        checks = sorted(HERE.glob("*.cpp"))
        steps = build_steps.compiling(self.command(["-O1"]), checks, self.folder / "main")
        steps += self.compiling(kernel_flags.baseline_sources(CSRC), "baseline", [])
        steps += [step for isa in self.targets for step in self.kernels(isa)]
        objects = [step.output for step in steps]
        program = self.folder / "check"
        flags = SANITIZERS if self.sanitized else ["-static"]
        link = [*COMPILERS[self.machine], *flags, *map(str, objects), "-o", str(program)]
        build_steps.build([*steps, build_steps.Step(program, objects, link)], self.folder)
        return program
