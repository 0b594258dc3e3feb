"""A program written against a release's names, schemas or flags still works. More may be added."""

import json
from pathlib import Path

import pytest
import torch

from tests.released import interface

RELEASES = sorted(Path(__file__).with_name("recordings").iterdir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)

# What CHANGELOG.md lists as broken: a parameter's new default, and flags that only abbreviated.
NEW_DEFAULTS = {("load_gguf", "packed"): "True", ("quantize", "format"): "'R8'"}
DROPPED_FLAGS = {"--te", "--tem", "--temp", "--p", "--pr", "--n", "--no", "--no-"}


def recorded(release, kind):
    return json.loads((release / f"{kind}.json").read_text()).items()


def accepts_the_same_calls(old, new):
    now = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    for index, (name, kind, default) in enumerate(old):
        if name not in now:
            return False
        new_index, new_kind, new_default = now.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or default not in (None, new_default):
            return False
        if kind.startswith("POSITIONAL") and new_index != index:
            return False
    return all(default or kind.startswith("VAR_") for _, kind, default in now.values())


@pytest.mark.parametrize(
    ("new", "accepts"),
    [
        (lambda x, y=1, w=0, *, z=2, v=3: 0, True),
        (lambda x=0, y=1, z=2: 0, True),
        (lambda x, y=1: 0, False),
        (lambda x, w=0, y=1, *, z=2: 0, False),
        (lambda x, *, y=1, z=2: 0, False),
        (lambda x, y=5, *, z=2: 0, False),
        (lambda x, y=1, *, z=2, v: 0, False),
    ],
)
def test_the_comparison_of_signatures(new, accepts):
    old = interface.parameters_of(lambda x, y=1, *, z=2: 0)
    assert accepts_the_same_calls(old, interface.parameters_of(new)) == accepts


@each_release
def test_signatures(release):
    for name, old in recorded(release, "signatures"):
        if name.endswith(".weight"):  # a property then, and now each layer's own parameter
            continue
        found, function = interface.resolve(name), name.partition(":")[2]
        old = old and [
            [n, kind, was and NEW_DEFAULTS.get((function, n), was)] for n, kind, was in old
        ]
        assert old is None or accepts_the_same_calls(old, interface.parameters_of(found)), name


@each_release
def test_schemas(release):
    parse, now = torch._C.parse_schema, interface.schemas()
    for name, old in recorded(release, "schemas"):
        assert parse(now[name]).is_backward_compatible_with(parse(old)), name


@each_release
def test_flags(release):
    now = interface.flags()
    for flag, old in recorded(release, "flags"):
        if flag.split()[1] in DROPPED_FLAGS:
            continue
        new = now.pop(flag)
        assert new["takes a value"] == old["takes a value"], flag
        assert old["required"] or not new["required"], flag
        if new["choices"]:
            assert old["choices"], flag
            assert set(old["choices"]) <= set(new["choices"]), flag
    commands = {flag.split()[0] for flag, _ in recorded(release, "flags")}
    assert not [
        flag for flag, new in now.items() if new["required"] and flag.split()[0] in commands
    ]
