"""The flags of the torch-facing layer, and the commands that rebuild it for another torch.

setup.py loads this file without the package, so it imports only its neighbour.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from . import kernel_flags

# The files that a build puts into the package.
LIBRARY = "_C.so"
BUILT_FOR = "_C.torch"  # the torch_identity() of the build
KIT = "_C.zip"  # what a rebuild needs: the torch-free objects, and the other sources

_TORCH = Path(torch.__file__).parent
# There is no -fopenmp: the ops run on torch's threads, through a function compiled into torch.
OPS_FLAGS = [
    *kernel_flags.COMMON,
    *("-O2", "-fwrapv", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"),
    "-Wno-array-bounds",  # GCC warns about torch's way of reading a long tuple
    *("-isystem", str(_TORCH / "include")),
    *("-isystem", str(_TORCH / "include/torch/csrc/api/include")),
]
_INSTALL_COMPILER = {
    "xcode-select": "xcode-select --install",
    "apt-get": "sudo apt-get install g++",
    "dnf": "sudo dnf install gcc-c++",
    "zypper": "sudo zypper install gcc-c++",
    "pacman": "sudo pacman -S gcc",
}


class BuildError(Exception):
    """There is no compiler, or it failed."""


def complaint_about_torch() -> str | None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) >= (2, 13):
        return None
    return (
        f"torch-cpuops needs torch 2.13 or later, and this is {torch.__version__}. "
        "Run `pip install --upgrade torch`."
    )


def torch_identity() -> str:
    """What must agree for a library to load: torch keeps no C++ ABI between builds."""
    abi = "cxx11" if torch.compiled_with_cxx11_abi() else "pre-cxx11"
    return f"{torch.__version__} {torch.version.git_version} {abi}"


class Compiler:
    """The C++ compiler that `CXX` names, or else the system's. Commands run beside `csrc`."""

    def __init__(self) -> None:
        chosen = _from_environment("CXX")
        candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
        for command in candidates:
            # It is run, since macOS has a `c++` that only offers to install one.
            with_version = [*command, "--version"]
            if (
                shutil.which(command[0])
                and subprocess.run(with_version, capture_output=True).returncode == 0
            ):
                self._command = [*command, *_from_environment("CXXFLAGS")]
                return
        if chosen:
            raise BuildError(f"CXX is {shlex.join(chosen)!r}, which does not run. Run `unset CXX`.")
        install = next(
            (command for tool, command in _INSTALL_COMPILER.items() if shutil.which(tool)),
            "conda install -c conda-forge cxx-compiler",
        )
        raise BuildError(f"No C++ compiler was found. Install one with `{install}`.")

    def compile(self, source: Path, output: Path) -> list[str]:
        return [*self._command, *OPS_FLAGS, "-Icsrc", "-c", str(source), "-o", str(output)]

    def link(self, objects: Iterable[Path], output: Path) -> list[str]:
        # No run path: torch is loaded first.
        libraries = [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-lshm", "-pthread"]
        # Apple's linker refuses undefined symbols unasked, and does not know this option.
        strict = [] if sys.platform == "darwin" else ["-Wl,--no-undefined"]
        flags = [*kernel_flags.PROCESSOR, *libraries, *strict, *_from_environment("LDFLAGS")]
        return [*self._command, "-shared", *map(str, objects), *flags, "-o", str(output)]


def run(command: list[str], root: Path) -> None:
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BuildError(
            f"This command failed with status {result.returncode}:\n"
            f"{shlex.join(command)}\n{result.stderr[:4000]}"
        )


def as_one_source(ops: Iterable[Path]) -> str:
    """Reading torch's headers takes most of a file's time, so several files share one reading."""
    return "".join(f'#include "ops/{path.name}"\n' for path in sorted(ops))


def _from_environment(name: str) -> list[str]:
    return shlex.split(os.environ.get(name, ""))
