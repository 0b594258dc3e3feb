"""Builds torch-free code through ninja, for setup.py and the checks that build it without torch.

They load this file by its path, so it imports nothing from the package. Paths are relative to the
project's root, so that a compiler cache sees the same commands in every copy of the sources.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple


class Step(NamedTuple):
    output: Path
    inputs: list[Path]
    command: list[str]


def native_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def compiling(command: list[str], sources: list[Path], folder: Path) -> list[Step]:
    """A step for each source, whose object has the same path within `folder`."""
    cache = ["ccache"] if shutil.which("ccache") else []  # torch's builder does the same
    steps = []
    for source in sources:
        output = folder / source.with_suffix(".o")
        files = ["-MMD", "-MF", f"{output}.d", "-c", str(source), "-o", str(output)]
        steps.append(Step(output, [source], [*cache, *command, "-Icsrc", *files]))
    return steps


def build(steps: list[Step], folder: Path) -> None:
    """Runs the steps that are out of date, and keeps the record of that in `folder`."""
    if not shutil.which("ninja"):  # as in torch's own builder, that only costs time
        for step in steps:
            step.output.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(step.command, check=True)
        return

    lines = [f"builddir = {_escaped(folder)}", "rule run", "  command = $words"]
    lines += ["  description = $out", "  depfile = $out.d", "  deps = gcc"]
    for output, inputs, command in steps:
        lines.append(f"build {_escaped(output)}: run {' '.join(map(_escaped, inputs))}")
        lines.append(f"  words = {_escaped(shlex.join(command))}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    jobs = os.environ.get("MAX_JOBS", "")
    limit = ["-j", jobs] if jobs.isdigit() else []
    subprocess.run(["ninja", "-f", str(folder / "build.ninja"), *limit], check=True)


def _escaped(text: str | Path) -> str:
    return str(text).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
