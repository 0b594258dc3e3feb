"""Each folder uses only those before it, and a package only through its `__init__`."""

import ast
import re
from importlib.util import resolve_name

import pytest

from tests.support import ROOT

CXX_ORDER = ["simd", "kernels", "isa", "plans", "ops"]
PYTHON_ORDER = [
    *("_core", "activations", "conv", "norm", "delta_rule", "attention", "widened"),
    *("packed", "pq2", "fla", "distributed", "tracing", "graph", "models", "runtime"),
    *("transformers", "gguf", "commands"),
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
