"""Builds one library from the torch-facing layer and the kernels of every instruction set."""

import importlib.util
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
kernel_flags = importlib.import_module("_core.kernel_flags")
toolchain = importlib.import_module("_core.toolchain")
if complaint := toolchain.complaint_about_torch():
    sys.exit(complaint)

CSRC = Path("csrc")
OBJECTS = Path(f"build/objects-{toolchain.torch_identity().split()[0]}")


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in CSRC.glob(pattern))


class BuildLibrary(BuildExtension):
    def finalize_options(self) -> None:
        super().finalize_options()
        # An editable install would compile in a temporary folder, and the next build start afresh.
        self.build_temp = str(OBJECTS)
        self.force = True  # ninja decides what is out of date

    def run(self) -> None:
        # In a checkout, an edit should recompile only what it touches.
        self.file_by_file = bool(self.inplace)
        super().run()
        (library,) = self.extensions
        package = Path(self.get_ext_fullpath(library.name)).parent
        write_kit(package / toolchain.KIT, library.extra_objects)
        (package / toolchain.BUILT_FOR).write_text(toolchain.torch_identity() + "\n")

    def build_extension(self, ext: Extension) -> None:
        baseline = kernel_flags.baseline_sources(CSRC)
        ext.extra_objects = self.compile_without_torch("baseline", baseline, [])
        for isa, target in kernel_flags.targets(CSRC, platform.machine()).items():
            ext.extra_objects += self.compile_without_torch(isa, target.sources, target.flags)
        if not self.file_by_file:
            all_ops = OBJECTS / "ops.cpp"
            all_ops.write_text(toolchain.ops_as_one_source(Path()))
            ext.sources = [str(all_ops)]
        super().build_extension(ext)

    def compile_without_torch(self, folder: str, files: list[Path], flags: list[str]) -> list[str]:
        return self.compiler.compile(
            [str(file) for file in files],
            output_dir=str(OBJECTS / folder),
            include_dirs=[str(CSRC.resolve())],
            extra_postargs=[*kernel_flags.KERNELS, *flags],
        )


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
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
