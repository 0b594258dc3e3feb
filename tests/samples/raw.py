"""The raw ops, by name. See test_pq2_ops.py and test_program_op.py for those built on these."""

import torch

import torch_cpuops  # noqa: F401

ops = torch.ops.cpuops
OP_NAMES = sorted(
    name.removeprefix("cpuops::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("cpuops::")
    and not name.startswith(("cpuops::_", "cpuops::pq2_", "cpuops::program"))
)


def schema_of(name):
    return getattr(ops, name).default._schema


def written_names(name):
    return [argument.name for argument in schema_of(name).arguments if argument.is_write]


def arguments_for(name, pool):
    return {argument.name: pool[argument.name] for argument in schema_of(name).arguments}


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def as_list(results):
    """As `as_tuple`, but empty for an op that returns nothing."""
    return [] if results is None else list(as_tuple(results))


def map_tensors(function, value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, value)


def run_on_copies(name, arguments):
    """All that a call returns and writes, leaving `arguments` as they were."""
    written = {key: arguments[key].clone() for key in written_names(name)}
    return [*as_list(getattr(ops, name)(**arguments | written)), *written.values()]


def run_all(calls):
    return [run_on_copies(*call) for call in calls]
