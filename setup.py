"""Builds one library from the torch-facing layer and the kernels of every instruction set."""

import importlib.util
import json
import os
import platform
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

if sys.platform == "win32":
    sys.exit("torch-cpuops builds on Linux and macOS. On Windows, use WSL.")
if importlib.util.find_spec("torch") is None:
    sys.exit("torch-cpuops compiles against torch. Run `pip install torch` first.")

# By its path, since importing the package would load the library that is yet to be built.
spec = importlib.util.spec_from_file_location("toolchain", "torch_cpuops/_toolchain.py")
toolchain = importlib.util.module_from_spec(spec)
spec.loader.exec_module(toolchain)

ROOT = Path()
CSRC = Path("csrc")
OBJECTS = Path(f"build/objects-{toolchain.torch_identity().split()[0]}")

Jobs = dict[Path, tuple[Path, list[str]]]  # for each object, its source and flags


def kernel_targets() -> dict[str, dict[str, list[str]]]:
    targets = json.loads((CSRC / "isa/targets.json").read_text())
    machine = platform.machine().lower()
    machine = {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)
    return {**targets["any"], **targets.get(machine, {})}


def jobs_for(pattern: str, folder: Path, flags: list[str]) -> Jobs:
    return {folder / path.with_suffix(".o"): (path, flags) for path in sorted(CSRC.glob(pattern))}


def torch_free_jobs() -> Jobs:
    jobs = jobs_for("isa/*.cpp", OBJECTS, ["-O2"])
    for isa, target in kernel_targets().items():
        macros = [f"-DCPUOPS_ISA={isa}", f"-DCPUOPS_ISA_{isa}"]
        flags = [*toolchain.KERNEL_FLAGS, *macros, *target["flags"]]
        for pattern in target.get("only", ["*.cpp"]):
            jobs |= jobs_for(f"kernels/{pattern}", OBJECTS / isa, flags)
    return jobs


def ops_jobs(file_by_file: bool) -> Jobs:
    if file_by_file:
        return jobs_for("ops/*.cpp", OBJECTS, toolchain.OPS_FLAGS)
    source, text = OBJECTS / "ops.cpp", toolchain.ops_as_one_source(ROOT)
    if not source.exists() or source.read_text() != text:
        source.write_text(text)
    return {source.with_suffix(".o"): (source, toolchain.OPS_FLAGS)}


def is_current(output: Path, record: Path, recipe: str) -> bool:
    """Whether `recipe` made `output`, and none of the files that it read has changed since."""
    try:
        started = record.stat().st_mtime_ns
        inputs = output.with_suffix(".d").read_text().replace("\\\n", " ").split()[1:]
        newest = max(os.stat(path).st_mtime_ns for path in inputs)
        return record.read_text() == recipe and newest <= started <= output.stat().st_mtime_ns
    except (FileNotFoundError, ValueError):
        return False


def update_object(output: Path, command: list[str]) -> None:
    record, recipe = output.with_suffix(".recipe"), f"{toolchain.torch_identity()}\n{command}"
    if is_current(output, record, recipe):
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    record.unlink(missing_ok=True)
    # Dated before the compiler reads anything, and in place only once it has finished.
    pending = output.with_suffix(".pending")
    pending.write_text(recipe)
    print(toolchain.run([*command, "-MMD"], ROOT), end="", file=sys.stderr)
    pending.replace(record)


def write_kit(path: Path, objects: list[Path]) -> None:
    sources = sorted([*CSRC.glob("ops/*.cpp"), *CSRC.glob("*/*.h")])
    with zipfile.ZipFile(path, "w") as kit:
        for file in [*sources, *objects]:
            # Without dates, so that installing the same code again finds its cached rebuild.
            name = file.relative_to(OBJECTS) if file in objects else file
            kit.writestr(zipfile.ZipInfo(str(name)), file.read_bytes())


def worker_count() -> int:
    if jobs := os.environ.get("MAX_JOBS"):
        return int(jobs)
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def build_into(package: Path, file_by_file: bool) -> None:
    compiler = toolchain.Compiler()
    OBJECTS.mkdir(parents=True, exist_ok=True)
    torch_free = torch_free_jobs()
    jobs = ops_jobs(file_by_file) | torch_free  # the slowest first
    commands = [compiler.compile(source, output, flags) for output, (source, flags) in jobs.items()]
    with ThreadPoolExecutor(worker_count()) as pool:
        list(pool.map(update_object, jobs, commands))

    toolchain.run(compiler.link(jobs, OBJECTS / toolchain.LIBRARY), ROOT)
    write_kit(OBJECTS / toolchain.KIT, list(torch_free))
    (OBJECTS / toolchain.BUILT_FOR).write_text(toolchain.torch_identity() + "\n")
    package.mkdir(parents=True, exist_ok=True)
    for name in (toolchain.KIT, toolchain.LIBRARY, toolchain.BUILT_FOR):
        (package / name).unlink(missing_ok=True)  # a running process may have the old one mapped
        shutil.move(OBJECTS / name, package / name)


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        package = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        try:
            # In a checkout, an edit should recompile only what it touches.
            build_into(package, file_by_file=bool(self.inplace))
        except toolchain.BuildError as error:
            raise CompileError(str(error)) from None


setup(
    ext_modules=[Extension("torch_cpuops._C", sources=[])],
    cmdclass={"build_ext": BuildLibrary},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},  # the library never calls Python
)
