"""The public signatures, op schemas and command-line flags, as plain data."""

import argparse
import importlib
import inspect

import torch

from torch_cpuops.commands import cli

MODULES = ("", ".packed", ".pq2", ".fla", ".activations", ".gguf", ".transformers")


def resolve(name):
    module, _, attributes = name.partition(":")
    found = importlib.import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found


def parameters_of(function):
    """`[name, kind, default]` for each parameter. None stands for an attribute, or no default."""
    if not callable(function):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _own_members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("torch_cpuops")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def signatures():
    names = []
    for module in (importlib.import_module(f"torch_cpuops{suffix}") for suffix in MODULES):
        for name in module.__all__:
            names.append(f"{module.__name__}:{name}")
            if inspect.isclass(kind := getattr(module, name)):
                names += [f"{module.__name__}:{name}.{member}" for member in _own_members(kind)]
    return {name: parameters_of(resolve(name)) for name in names}


def schemas():
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("cpuops::")]
    public = sorted(name.removeprefix("cpuops::") for name in names if "::_" not in name)
    return {name: str(getattr(torch.ops.cpuops, name).default._schema) for name in public}


def flags():
    (commands,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"{command} {flag}": {
            "takes a value": action.nargs != 0,
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for command, parser in commands.choices.items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }
