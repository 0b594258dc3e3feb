"""What the build would tell the compiler and setuptools on a Mac. No Mac has run it."""

import _osx_support
import platform
import runpy
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import ROOT
from torch_cpuops._core import kernel_flags, toolchain

UNIVERSAL = ["clang", "-bundle", "-arch", "arm64", "-arch", "x86_64", "-g"]  # python.org's


def processors(command):
    return {command[index + 1] for index, word in enumerate(command) if word == "-arch"}


@pytest.mark.parametrize(("machine", "isa"), [("arm64", "neon"), ("x86_64", "avx2")])
def test_all_is_built_for_the_processor_that_runs_python(monkeypatch, machine, isa):
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        mac.setattr(platform, "machine", lambda: machine)
        flags = runpy.run_path(kernel_flags.__file__)
    assert processors(flags["KERNELS"]) == processors(flags["COMMON"]) == {machine}
    assert flags["targets"](ROOT / "csrc", machine).keys() & {"neon", "avx2"} == {isa}

    monkeypatch.setattr(kernel_flags, "PROCESSOR", flags["PROCESSOR"])
    assert processors(toolchain.Compiler().link([], Path("a.so"))) == {machine}
    for name, value in kernel_flags.setuptools_environment().items():
        monkeypatch.setenv(name, value)
    assert processors(_osx_support.compiler_fixup(UNIVERSAL, [])) == {machine}
    assert sysconfig.get_platform() == f"macosx-11.0-{machine}"
