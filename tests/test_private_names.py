"""`private_names.py` has just those private names of other libraries that the source uses."""

import ast
import re
from collections import namedtuple

import pytest
from torch import nn
from transformers import GenerationMixin

from tests.private_names import OUR_OWN, ROWS
from tests.support import ROOT

LISTED = {name for names in ROWS.values() for name in names}
# These are theirs even where the package defines them too.
INHERITED = {*dir(nn.Module()), *dir(GenerationMixin)}
# Python documents these, whose underscore only avoids clashes.
STANDARD = {*dir(namedtuple("Any", "")), "_exit"}
AFFIX_METHODS = {"startswith", "endswith", "removeprefix", "removesuffix"}


def is_private(name):
    return isinstance(name, str) and bool(re.fullmatch(r"_[A-Za-z]\w*", name))


class Names(ast.NodeVisitor):
    """Whatever is used and not defined is foreign. So is a method that only others call."""

    def __init__(self, texts):
        self.used, self.defined, self.methods, self.imported = set(), set(), set(), set()
        for text in texts:
            self.libraries = set()
            self.visit(ast.parse(text))

    @property
    def all(self):
        return set(filter(is_private, self.used | self.defined | self.imported))

    @property
    def foreign(self):
        found = self.imported | (self.used - self.defined) | (self.methods - self.used)
        return set(filter(is_private, found | ((self.used | self.methods) & INHERITED)))

    def visit_Import(self, node):
        self.imported |= {part for alias in node.names for part in alias.name.split(".")}
        self.libraries |= {alias.asname or alias.name.partition(".")[0] for alias in node.names}

    def visit_ImportFrom(self, node):
        if not node.level:
            self.imported |= {*node.module.split("."), *(alias.name for alias in node.names)}
            self.libraries |= {alias.asname or alias.name for alias in node.names}

    def visit_Attribute(self, node):
        root, *path = ast.unparse(node.value).split(".")
        if root in self.libraries and "cpuops" not in path and "(" not in ".".join(path):
            self.imported.add(node.attr)
        elif root == "self" and not path and isinstance(node.ctx, ast.Store):
            self.defined.add(node.attr)
        elif "cpuops" not in path and root != "ops":
            self.used.add(node.attr)
        self.generic_visit(node)

    def visit_Constant(self, node):
        self.used.add(node.value)

    def visit_keyword(self, node):
        self.defined.add(node.arg)
        self.generic_visit(node)

    def visit_ClassDef(self, node):
        self.defined.add(node.name)
        for member in node.body:
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                self.methods.add(member.name)
                if f"super().{member.name}(" not in ast.unparse(member):
                    self.defined.add(member.name)
            elif isinstance(member, ast.AnnAssign):
                self.defined.add(member.target.id)
        self.generic_visit(node)

    def visit_Assign(self, node):
        self.defined |= {target.id for target in node.targets if isinstance(target, ast.Name)}
        self.generic_visit(node)

    def visit_JoinedStr(self, node):
        self._visit_without_text(node.values)

    def visit_BinOp(self, node):
        self._visit_without_text([node.left, node.right])

    def visit_Call(self, node):
        if getattr(node.func, "attr", None) in AFFIX_METHODS:
            self._visit_without_text([node.func, *node.args])
        else:
            self.generic_visit(node)

    def _visit_without_text(self, nodes):
        """Text there is a piece of a name."""
        for node in nodes:
            if not isinstance(node, ast.Constant):
                self.visit(node)


@pytest.fixture(scope="module")
def names():
    return Names(path.read_text() for path in ROOT.glob("torch_cpuops/**/*.py"))


def test_every_foreign_name_is_listed(names):
    library = "".join(path.read_text() for path in ROOT.glob("csrc/ops/**/*.cpp"))
    own_ops = set(re.findall(r'"(_\w+)["(]', library))
    unlisted = names.foreign - LISTED - STANDARD - OUR_OWN - own_ops
    assert not unlisted, f"use public names, or add to tests/private_names.py: {sorted(unlisted)}"


def test_every_listed_name_is_used(names):
    unused = sorted((LISTED | OUR_OWN) - names.all)
    assert not unused, f"remove from tests/private_names.py: {unused}"


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("check", ROWS, ids=lambda check: check.__name__)
def test_a_name_does_what_we_rely_on(check):
    assert check.__doc__
    check()


@pytest.mark.parametrize(
    "text",
    [
        "from torch._x import y",
        "import torch\nclass A:\n def _x(self): self._x(torch._x)",
        "model.config._x",
        "getattr(model, '_x', None)",
        "class A(B):\n def _x(self): pass",
        "class A(B):\n def _x(self): super()._x()",
        "model._x = 1",
    ],
)
def test_a_foreign_name_is_found(text):
    assert Names([text]).foreign == {"_x"}


def test_our_own_names_pass():
    text = "class A:\n def _x(self): self._y = self._x(f'{a}_z', a.endswith('_w'), other._y)"
    assert not Names([text]).foreign
