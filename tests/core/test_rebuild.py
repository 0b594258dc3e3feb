"""The rebuild for another torch, on a kit of one small file. .ci/check-install has the real kit."""

import ctypes
import errno
import fcntl
import multiprocessing
import os
import re
import shutil
import time
import zipfile
from pathlib import Path

import pytest

import torch_cpuops
from tests.support import ROOT, run_python
from torch_cpuops._core import rebuild
from torch_cpuops._core.rebuild import cache_directory, matching_library
from torch_cpuops._core.toolchain import BUILT_FOR, KIT, LIBRARY, torch_identity

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
fork = multiprocessing.get_context("fork")


def write_kit(package, answer):
    source = f'extern "C" [[gnu::visibility("default")]] int answer() {{ return {answer}; }}'
    with zipfile.ZipFile(package / KIT, "w") as kit:
        kit.writestr("csrc/ops/answer.cpp", source)


def answer_of(package):
    return ctypes.CDLL(str(matching_library(package))).answer()


@pytest.fixture
def package(tmp_path, monkeypatch):
    """An installed package that was built for another torch."""
    monkeypatch.setenv("CPUOPS_CACHE_DIR", str(tmp_path / "a cache"))
    folder = tmp_path / "package"
    folder.mkdir()
    (folder / BUILT_FOR).write_text("2.0.0 other\n")
    write_kit(folder, 42)
    return folder


@pytest.fixture
def held_compiler(tmp_path, monkeypatch):
    """The compiler notes each compilation in `started`, then waits for `go` to exist."""
    started, go, script = tmp_path / "started", tmp_path / "go", tmp_path / "compiler"
    script.write_text(
        f"""#!/bin/sh
        case " $* " in *" -c "*)
          echo >>'{started}'
          until [ -e '{go}' ]; do sleep 0.02; done
        esac
        exec c++ "$@"
        """
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    yield started, go
    go.touch()


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.01)


def start_import(package):
    process = fork.Process(target=lambda: os._exit(answer_of(package)), daemon=True)
    process.start()
    return process


def test_this_build_records_its_torch_and_carries_a_kit():
    installed = Path(torch_cpuops.__file__).parent
    assert (installed / BUILT_FOR).read_text().strip() == torch_identity()
    with zipfile.ZipFile(installed / KIT) as kit:
        assert {"csrc/ops/library.cpp", "baseline/csrc/isa/isa.o"} <= set(kit.namelist())


def test_a_matching_library_is_used_as_it_is(package, capsys):
    (package / BUILT_FOR).write_text(torch_identity() + "\n")
    assert matching_library(package) == package / LIBRARY
    assert not cache_directory().exists()
    assert capsys.readouterr() == ("", "")


def test_a_mismatch_is_rebuilt_once_with_one_line(package, capsys, monkeypatch):
    assert answer_of(package) == 42
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1
    assert "torch 2.0.0" in err and str(cache_directory()) in err

    monkeypatch.setenv("CXX", "false")
    assert answer_of(package) == 42
    assert capsys.readouterr() == ("", "")


def test_other_sources_and_another_torch_get_their_own_builds(package, monkeypatch):
    first = matching_library(package)
    write_kit(package, 7)
    assert answer_of(package) == 7
    second = matching_library(package)
    monkeypatch.setattr(rebuild, "torch_identity", lambda: "3.0.0 newer")
    assert len({first, second, matching_library(package)}) == 3


def test_processes_that_import_at_once_share_one_build(package, held_compiler):
    started, go = held_compiler
    processes = [start_import(package) for _ in range(4)]
    wait_for(started)
    time.sleep(0.5)  # for the others to reach the lock
    go.touch()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [42] * 4
    assert started.read_text() == "\n"


def test_a_killed_build_neither_blocks_nor_litters(package, held_compiler, monkeypatch):
    started, _ = held_compiler
    killed = start_import(package)
    wait_for(started)
    killed.kill()  # its compiler lives on
    killed.join()

    monkeypatch.delenv("CXX")
    successor = start_import(package)
    successor.join(60)
    assert successor.exitcode == 42
    assert {path.name for path in matching_library(package).parent.iterdir()} == {LIBRARY, "lock"}


def test_a_file_system_without_locks_will_do(package, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert answer_of(package) == 42


def test_without_a_compiler_the_error_gives_the_command(package, tmp_path, monkeypatch, capsys):
    shutil.copy(shutil.which("true"), tmp_path / "dnf")
    shutil.copy(shutil.which("false"), tmp_path / "c++")  # as macOS has, before its tools
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(ImportError, match=r"torch 2\.0\.0.*`sudo dnf install gcc-c\+\+`"):
        matching_library(package)
    assert capsys.readouterr().err == ""


def test_a_wrong_cxx_is_named(package, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ImportError, match="CXX is 'no-such-compiler'"):
        matching_library(package)


def test_a_failed_build_shows_the_diagnostics_and_caches_nothing(package):
    write_kit(package, "not_declared")
    with pytest.raises(ImportError, match=r"(?s)could not be rebuilt.*not_declared"):
        matching_library(package)
    assert [path.name for path in cache_directory().glob("*/*")] == ["lock"]


def test_an_unusable_cache_names_the_way_out(package):
    cache_directory().touch()
    with pytest.raises(ImportError, match="CPUOPS_CACHE_DIR"):
        matching_library(package)


def test_the_cache_is_the_users_own(tmp_path, monkeypatch):
    monkeypatch.delenv("CPUOPS_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    assert cache_directory() == tmp_path / "caches/torch-cpuops"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_directory().is_relative_to(tmp_path)


def test_an_old_torch_is_refused_and_never_replaced():
    result = run_python("-c", "import torch; torch.__version__ = '2.9.1'; import torch_cpuops")
    assert "needs torch 2.13 or later, and this is 2.9.1" in result.stderr
    assert re.search(r'^dependencies = \["torch",', (ROOT / "pyproject.toml").read_text(), re.M)
