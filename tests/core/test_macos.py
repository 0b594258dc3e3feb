"""What setup.py would tell the compiler and setuptools on a Mac. No Mac has run it."""

import _osx_support
import os
import platform
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.utils.cpp_extension  # noqa: F401 (before the system changes)

from tests.support import ROOT

UNIVERSAL = "-O3 -arch arm64 -arch x86_64 -g"  # as in python.org's Python


def processors(command):
    return {command[index + 1] for index, word in enumerate(command) if word == "-arch"}


@pytest.mark.parametrize(("machine", "isa"), [("arm64", "neon"), ("x86_64", "avx2")])
def test_all_is_built_for_the_processor_that_runs_python(monkeypatch, machine, isa):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(_osx_support, "_SYSTEM_VERSION_TUPLE", (14, 0))
    with (
        mock.patch("sys.platform", "darwin"),
        mock.patch("setuptools.setup") as setup,
        mock.patch.dict(sys.modules),
        mock.patch.dict(os.environ, ARCHFLAGS="-arch arm64 -arch x86_64"),
    ):
        script = runpy.run_path("setup.py")
        with mock.patch.object(script["build_steps"], "build") as build:
            script["compile_without_torch"]()
        pythons = _osx_support.customize_config_vars({"CFLAGS": UNIVERSAL, "LDSHARED": UNIVERSAL})
        rebuilder = script["toolchain"].Compiler()

    steps, settings = build.call_args.args[0], setup.call_args.kwargs
    commands = [step.command for step in steps]
    commands += [pythons["CFLAGS"].split(), pythons["LDSHARED"].split()]
    commands += [settings["ext_modules"][0].extra_compile_args]
    commands += [rebuilder.compile(Path("a.cpp"), Path("a.o")), rebuilder.link([], Path("a.so"))]
    assert all(processors(command) == {machine} for command in commands)
    assert {part for step in steps for part in step.output.parts} & {"neon", "avx2"} == {isa}
    assert settings["options"]["bdist_wheel"]["plat_name"].endswith(machine)
