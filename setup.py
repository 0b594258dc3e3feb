"""Builds one library from the torch-facing layer and the kernels of every instruction set."""

import importlib.util
import os
import platform
import sys
import zipfile
from pathlib import Path

from setuptools import Extension, setup

if sys.platform == "win32":
    sys.exit("torch-cpuops builds on Linux and macOS. On Windows, use WSL.")
if importlib.util.find_spec("torch") is None:
    sys.exit("torch-cpuops compiles against torch. Run `pip install torch` first.")

from torch.utils.cpp_extension import BuildExtension, CppExtension

# On its own, since importing the package would load the library that is yet to be built.
spec = importlib.util.spec_from_file_location("_core", "torch_cpuops/_core/__init__.py")
sys.modules["_core"] = importlib.util.module_from_spec(spec)
build_steps = importlib.import_module("_core.build_steps")
kernel_flags = importlib.import_module("_core.kernel_flags")
toolchain = importlib.import_module("_core.toolchain")
if complaint := toolchain.complaint_about_torch():
    sys.exit(complaint)

wheel = {"py_limited_api": "cp310"}
if kernel_flags.PROCESSOR:
    # A universal2 Python would build for both processors, and name the wheel so. torch has one.
    os.environ["ARCHFLAGS"] = " ".join(kernel_flags.PROCESSOR)
    wheel["plat_name"] = f"macosx_11_0_{platform.machine()}"

CSRC = Path("csrc")
OBJECTS = Path(f"build/objects-{toolchain.torch_identity().split()[0]}")
OP_GROUPS = 2  # fewer make a fresh build cheaper, and more an edit


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in CSRC.glob(pattern))


class BuildLibrary(BuildExtension):
    def finalize_options(self) -> None:
        super().finalize_options()
        # An editable install would compile in a temporary folder, and the next build start afresh.
        self.build_temp = str(OBJECTS)
        self.force = True  # ninja decides what is out of date

    def run(self) -> None:
        super().run()
        (library,) = self.extensions
        package = Path(self.get_ext_fullpath(library.name)).parent
        write_kit(package / toolchain.KIT, library.extra_objects)
        (package / toolchain.BUILT_FOR).write_text(toolchain.torch_identity() + "\n")

    def build_extension(self, ext: Extension) -> None:
        ext.extra_objects = compile_without_torch()
        ext.sources = group_ops()
        super().build_extension(ext)


def compile_without_torch() -> list[str]:
    command = [*build_steps.native_compiler(), *kernel_flags.KERNELS]
    baseline = kernel_flags.baseline_sources(CSRC)
    steps = build_steps.compiling(command, baseline, OBJECTS / "baseline")
    for isa, target in kernel_flags.targets(CSRC, platform.machine()).items():
        steps += build_steps.compiling([*command, *target.flags], target.sources, OBJECTS / isa)
    build_steps.build(steps, OBJECTS / "torch-free")
    return [str(step.output) for step in steps]


def group_ops() -> list[str]:
    ops = sorted(CSRC.glob("ops/*.cpp"))
    groups = [OBJECTS / f"ops{index}.cpp" for index in range(OP_GROUPS)]
    for index, group in enumerate(groups):
        members = ops[index * len(ops) // OP_GROUPS : (index + 1) * len(ops) // OP_GROUPS]
        text = toolchain.as_one_source(members)
        if not group.exists() or group.read_text() != text:  # ninja goes by the date
            group.write_text(text)
    return [str(group) for group in groups]


def write_kit(path: Path, objects: list[str]) -> None:
    files = {name: name for name in sources("ops/*.cpp") + sources("**/*.h")}
    files |= {str(Path(name).resolve().relative_to(OBJECTS.resolve())): name for name in objects}
    with zipfile.ZipFile(path, "w") as kit:
        for name, file in files.items():
            # Without dates, so that installing the same code again finds its cached rebuild.
            kit.writestr(zipfile.ZipInfo(name), Path(file).read_bytes())


setup(
    ext_modules=[
        CppExtension(
            "torch_cpuops._C",
            sources("ops/*.cpp"),
            include_dirs=[str(CSRC.resolve())],
            libraries=["shm"],
            extra_compile_args=[*toolchain.OPS_FLAGS],
            py_limited_api=True,  # the library never calls Python
        )
    ],
    cmdclass={"build_ext": BuildLibrary.with_options(no_python_abi_suffix=True)},
    options={"bdist_wheel": wheel},
)
