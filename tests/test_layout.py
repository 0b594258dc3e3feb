"""Each folder uses only those before it, a package only through its `__init__`, and no circle."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support import ROOT

CXX_ORDER = ["simd", "kernels", "isa", "plans", "ops"]
PYTHON_ORDER = [
    *("_core", "activations", "conv", "norm", "delta_rule", "attention", "widened"),
    *("packed", "pq2", "fla", "distributed", "tracing", "graph", "models", "runtime"),
    *("transformers", "gguf", "text", "serving", "commands"),
]
PACKAGE = ROOT / "torch_cpuops"


def cxx_faults(folder, text):
    for bracket, header in re.findall(r'#include (["<])(.*)[">]', text):
        source = header.partition("/")[0]
        if bracket == '"' and source not in CXX_ORDER[: CXX_ORDER.index(folder) + 1]:
            yield header
        if source in ("torch", "ATen", "c10") and folder != "ops":
            yield header


def python_faults(package, text):
    own = package.split(".")[1]
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [resolve_name("." * node.level + (node.module or ""), package)]
        else:
            continue
        for module in modules:
            root, other, *inner = [*module.split("."), ""]
            if root != "torch_cpuops" or other == own:
                continue
            names = [alias.name for alias in node.names]
            reaches_in = any(inner) or any((PACKAGE / other / f"{n}.py").exists() for n in names)
            is_earlier = other in PYTHON_ORDER[: PYTHON_ORDER.index(own)]
            if not is_earlier or (reaches_in and other != "_core"):
                yield module


def test_the_order_of_imports():
    faults = {}
    for path in [*ROOT.glob("csrc/**/*.h"), *ROOT.glob("csrc/**/*.cpp")]:
        faults[path] = list(cxx_faults(path.relative_to(ROOT).parts[1], path.read_text()))
    for path in PACKAGE.glob("*/**/*.py"):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        faults[path] = list(python_faults(package, path.read_text()))
    assert len(faults) > 100
    assert not {path: found for path, found in faults.items() if found}


@pytest.mark.parametrize(
    ("find", "place", "text"),
    [
        (cxx_faults, "kernels", '#include "plans/host.h"'),
        (cxx_faults, "plans", "#include <c10/util/Half.h>"),
        (python_faults, "torch_cpuops.packed", "from ..pq2 import pack"),
        (python_faults, "torch_cpuops.gguf", "from ..models.report import Entry"),
        (python_faults, "torch_cpuops.gguf", "from ..models import report"),
        (python_faults, "torch_cpuops.gguf", "def f():\n import torch_cpuops"),
        (python_faults, "torch_cpuops.gguf.architectures", "from ... import patch"),
    ],
)
def test_a_wrong_import_is_found(find, place, text):
    assert list(find(place, text))


def test_modules_lie_in_packages_and_carry_no_mark():
    assert sorted(path.name for path in PACKAGE.glob("*.py")) == ["__init__.py", "__main__.py"]
    assert not list(PACKAGE.glob("**/_[!_]*.py"))


def circles(sources):
    """Among the modules and subfolders of any one folder. `sources` has each module's text.

    An import inside a function counts too. One of a folder's own `__init__` is a part of it.
    """
    folders = {}
    for name, text in sources.items():
        package = name.rpartition(".")[0]
        for node in ast.walk(ast.parse(text)):
            if not isinstance(node, ast.ImportFrom):
                continue
            base = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                candidates = f"{base}.{alias.name}", f"{base}.{alias.name}.__init__", base
                target = next((c for c in (*candidates, f"{base}.__init__") if c in sources), name)
                own, other = name.split("."), target.split(".")
                if own != other:
                    depth = next(i for i, part in enumerate(own) if part != other[i])
                    uses = folders.setdefault(".".join(own[:depth]), {})
                    uses.setdefault(own[depth], set()).add(other[depth])
    for folder, uses in folders.items():
        try:
            TopologicalSorter(uses).prepare()
        except CycleError as error:
            yield folder, error.args[1]


def test_no_package_has_a_circle():
    paths = {path: path.relative_to(ROOT).with_suffix("") for path in PACKAGE.glob("**/*.py")}
    assert not dict(circles({".".join(n.parts): path.read_text() for path, n in paths.items()}))


@pytest.mark.parametrize(
    "sources",
    [
        {"p.a": "from .b import x", "p.b": "def f():\n from . import a"},
        {"p.a": "from .s.b import x", "p.s.b": "", "p.s.c": "from ..a import y"},
        {"p.__init__": "from .a import x", "p.a": "from . import y"},
    ],
)
def test_a_circle_is_found(sources):
    assert [folder for folder, _ in circles(sources)] == ["p"]


def test_modules_are_swapped_in_one_place():
    swap = re.compile(r"\.(set_submodule|add_module|register_module)\(")
    found = [path.name for path in PACKAGE.glob("**/*.py") if swap.search(path.read_text())]
    assert found == ["conversion.py"]


def test_the_tests_mirror_the_package_and_hide_no_library():
    """pytest would import a folder with an `__init__` under its bare name, such as `gguf`."""
    loose = {path.stem for path in ROOT.glob("tests/test_*.py")}
    assert loose == {
        f"test_{n}" for n in ("docs", "examples", "layout", "pairwise", "private_names")
    }
    assert [path.parent.name for path in ROOT.glob("tests/**/__init__.py")] == ["samples"]
