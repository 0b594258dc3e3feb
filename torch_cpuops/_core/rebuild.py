"""Rebuilds the torch-facing layer, once, when the installed library is for another torch."""

import fcntl
import hashlib
import os
import platform
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

from . import kernel_flags, toolchain
from .toolchain import BUILT_FOR, KIT, LIBRARY, BuildError, Compiler, torch_identity


def matching_library(package: Path) -> Path:
    """The library to load under this torch: the one in `package`, or one in the user's cache."""
    if complaint := toolchain.complaint_about_torch():
        raise ImportError(complaint)
    record = package / BUILT_FOR
    if not record.exists() or (built_for := record.read_text().strip()) == torch_identity():
        return package / LIBRARY

    mismatch = (
        f"torch_cpuops was built for torch {built_for.partition(' ')[0]}, "
        f"not for this build of {torch.__version__}"
    )
    try:
        library = cache_directory() / _cache_key(package / KIT) / LIBRARY
        if not library.exists():
            _build_once(package / KIT, library, mismatch)
    except (BuildError, zipfile.BadZipFile) as error:
        raise ImportError(f"{mismatch}, and could not be rebuilt. {error}") from None
    except OSError as error:
        raise ImportError(
            f"{mismatch}, and could not be rebuilt: {error}. "
            "CPUOPS_CACHE_DIR can name another folder to build in."
        ) from None
    return library


def cache_directory() -> Path:
    if chosen := os.environ.get("CPUOPS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual)
    return Path(caches, "torch-cpuops").absolute()


def _cache_key(kit: Path) -> str:
    # Unlike machines may share a home folder. The compiler is left out, so that it may be removed.
    system = (torch_identity(), sys.platform, platform.machine(), platform.libc_ver())
    files = (kit, Path(toolchain.__file__), Path(kernel_flags.__file__))
    recipe = b"".join(file.read_bytes() for file in files) + repr(system).encode()
    return f"torch-{torch.__version__}-{hashlib.sha256(recipe).hexdigest()[:16]}"


def _build_once(kit: Path, library: Path, mismatch: str) -> None:
    folder = library.parent
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the system releases it if its holder is killed
        except OSError:
            pass  # a file system without locks: each process builds, and the renames keep it safe
        else:
            for abandoned in folder.glob("build-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        if library.exists():
            return

        compiler = Compiler()
        print(f"{mismatch}: rebuilding once (about a minute) into {folder}", file=sys.stderr)
        # A folder of its own, as a killed process's compiler may still be writing to the last one.
        with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:
            built = _build(compiler, kit, Path(scratch))
            with open(built, "rb") as file:
                os.fsync(file.fileno())
            built.replace(library)


def _build(compiler: Compiler, kit: Path, root: Path) -> Path:
    with zipfile.ZipFile(kit) as archive:
        archive.extractall(root)
        kernels = [Path(name) for name in archive.namelist() if name.endswith(".o")]
    source, ops = Path("ops.cpp"), Path("ops.o")
    (root / source).write_text(toolchain.as_one_source(root.glob("csrc/ops/*.cpp")))
    toolchain.run(compiler.compile(source, ops), root)
    toolchain.run(compiler.link([ops, *kernels], Path(LIBRARY)), root)
    return root / LIBRARY
