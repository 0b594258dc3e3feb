"""Builds one library from the torch-facing layer and the kernels of every instruction set."""

from __future__ import annotations

import json
import platform
import sys
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

CSRC = Path("csrc")
FLAGS = ["-std=c++20", "-g0", "-fvisibility=hidden", "-Wall"]
# Only the kernels' explicit fma() may fuse, or a loop's body and its tail could round differently.
KERNEL_FLAGS = [*FLAGS, "-O3", "-fno-wrapv", "-ffp-contract=off", "-fno-math-errno", "-Wextra"]
OPENMP = ["-Xpreprocessor", "-fopenmp"] if sys.platform == "darwin" else ["-fopenmp"]


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in CSRC.glob(pattern))


def kernel_targets() -> dict[str, dict[str, list[str]]]:
    targets = json.loads((CSRC / "isa/targets.json").read_text())
    machine = platform.machine().lower()
    machine = {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)
    return {**targets["any"], **targets.get(machine, {})}


class BuildWithKernels(BuildExtension):
    def finalize_options(self) -> None:
        super().finalize_options()
        # An editable install would compile in a temporary folder, and the next build start afresh.
        self.build_temp = f"build/objects-{torch.__version__}"

    def build_extension(self, ext: Extension) -> None:
        ext.extra_objects = [
            path
            for isa, target in kernel_targets().items()
            for path in self.compile_kernels(isa, target)
        ]
        super().build_extension(ext)

    def compile_kernels(self, isa: str, target: dict[str, list[str]]) -> list[str]:
        patterns = target.get("only", ["*.cpp"])
        return self.compiler.compile(
            [path for pattern in patterns for path in sources(f"kernels/{pattern}")],
            output_dir=str(Path(self.build_temp, isa)),
            macros=[("CPUOPS_ISA", isa), (f"CPUOPS_ISA_{isa}", None)],
            include_dirs=[str(CSRC.resolve())],
            extra_postargs=[*KERNEL_FLAGS, *target["flags"]],
        )


setup(
    ext_modules=[
        CppExtension(
            "torch_cpuops._C",
            sources("ops/*.cpp") + sources("isa/*.cpp"),
            depends=sources("*/*"),
            include_dirs=[str(CSRC.resolve())],
            extra_compile_args=[*FLAGS, "-O2", *OPENMP],
            py_limited_api=True,  # the library never calls Python
        )
    ],
    cmdclass={"build_ext": BuildWithKernels.with_options(no_python_abi_suffix=True)},
)
