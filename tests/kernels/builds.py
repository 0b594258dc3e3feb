"""Compiles the kernels of every instruction set and links them with the program in this folder."""

from __future__ import annotations

import os
import runpy
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

HERE = Path(__file__).resolve().parent
CSRC = HERE.parents[1] / "csrc"
OUTPUT = HERE.parents[1] / "build/check-kernels"
FLAGS_FILE = HERE.parents[1] / "torch_cpuops/_core/kernel_flags.py"
kernel_flags = SimpleNamespace(**runpy.run_path(str(FLAGS_FILE)))  # the package would need torch

COMPILERS = {"x86_64": os.environ.get("CXX", "g++"), "aarch64": "aarch64-linux-gnu-g++"}
FLAGS = [*kernel_flags.KERNELS, f"-I{CSRC}"]  # as shipped; later flags override them
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
ON_AVX2 = [
    *(flag for flag in kernel_flags.targets(CSRC, "x86_64")["avx2"].flags if flag.startswith("-m")),
    "-Wno-psabi",
]

# The assembler refuses whatever the oldest CPU that picks a set lacks.
HASWELL = "generic64+avx2+fma+f16c+bmi+bmi2+lzcnt+popcnt+movbe"
SKYLAKE = f"{HASWELL}+avx512f+avx512cd+avx512bw+avx512vl+avx512dq"
OLDEST_CPU = {
    "avx2": HASWELL,
    "avx_vnni": f"{HASWELL}+avx_vnni",
    "avx512_bw": SKYLAKE,
    "avx512": f"{SKYLAKE}+avx512_vnni",  # Cascade Lake
    "avx512_bf16": f"{SKYLAKE}+avx512_vnni+avx512_bf16",  # Cooper Lake
}


class CheckFailed(Exception):
    pass


def run(*command: str | Path) -> str:
    """Returns all that the command printed."""
    words = [str(word) for word in command]
    result = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        raise CheckFailed(f"{shlex.join(words)}\n{result.stdout}exit status {result.returncode}")
    return result.stdout


def is_fresh(output: Path, source: Path) -> bool:
    shared = [*CSRC.rglob("*.h"), *HERE.rglob("*.h"), CSRC / "isa/targets.json"]
    shared += [Path(__file__), FLAGS_FILE]
    newest = max(path.stat().st_mtime for path in [source, *shared])
    return output.exists() and output.stat().st_mtime > newest


@dataclass(frozen=True)
class Build:
    machine: str
    sanitized: bool = False  # with all that goes beyond AVX2 on emulated intrinsics

    @property
    def targets(self) -> dict[str, Any]:
        return kernel_flags.targets(CSRC, self.machine)

    @property
    def compiler(self) -> str:
        return COMPILERS[self.machine]

    @property
    def folder(self) -> Path:
        return OUTPUT / self.machine / Path(self.compiler).name

    def compile(self, sources: list[Path], name: str, flags: list[str]) -> list[Path]:
        def compile_one(source: Path) -> Path:
            output = self.folder / name / f"{source.stem}.o"
            if not is_fresh(output, source):
                print(run(self.compiler, *FLAGS, *flags, "-c", source, "-o", output), end="")
            return output

        (self.folder / name).mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(compile_one, sources))

    def flags(self, isa: str) -> list[str]:
        flags = self.targets[isa].flags
        if self.sanitized:
            return [
                *SANITIZERS,
                "-Og",
                "-g1",
                *(self.emulating(isa) if isa in OLDEST_CPU else flags),
            ]
        if isa not in OLDEST_CPU:
            return flags
        external = ["-fno-integrated-as", "-fno-addrsig"] if "clang" in self.compiler else []
        return [*flags, *external, f"-Wa,-march={OLDEST_CPU[isa]}"]

    def emulating(self, isa: str) -> list[str]:
        """Flags for AVX2, with the set's feature macros defined after the real <immintrin.h>."""
        flags = self.targets[isa].flags
        added = [flag for flag in flags if flag.startswith("-m") and flag not in ON_AVX2]
        macros = "".join(f"#define __{flag.removeprefix('-m').upper()}__ 1\n" for flag in added)
        header = self.folder / f"{isa}-features.h"
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text(f"#include <immintrin.h>\n{macros}")
        defines = [flag for flag in flags if flag.startswith("-D")]
        return [*ON_AVX2, *defines, f"-I{HERE / 'emulated'}", "-include", str(header)]

    def kernels(self, isa: str) -> list[Path]:
        sources = self.targets[isa].sources
        return self.compile(sources, f"{isa}-sanitized" if self.sanitized else isa, self.flags(isa))

    def program(self) -> Path:
        objects = self.compile(sorted(HERE.glob("*.cpp")), "main", ["-O1"])
        name, flags = (
            ("baseline-sanitized", [*SANITIZERS, "-Og"]) if self.sanitized else ("baseline", [])
        )
        objects += self.compile(kernel_flags.baseline_sources(CSRC), name, flags)
        objects += [path for isa in self.targets for path in self.kernels(isa)]
        program = self.folder / ("check-sanitized" if self.sanitized else "check")
        run(
            self.compiler, *(SANITIZERS if self.sanitized else ["-static"]), *objects, "-o", program
        )
        return program
