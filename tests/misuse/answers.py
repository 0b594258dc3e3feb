"""The right answer to a raw op's call, from the float64 composites and autograd. No kernel runs."""

import torch

import torch_cpuops as cpuops
from tests.samples import OPS
from tests.samples.packed_answers import dense, dequantized
from tests.samples.raw import as_list, map_tensors, schema_of, written_names
from torch_cpuops.packed import PackedMatrix, describe


def right_answer(name, arguments):
    """What op `name` should return, then what it should write. None stands for an empty result."""
    wide = map_tensors(_wide_copy, arguments)
    with cpuops.disabled():
        if name.endswith("_backward"):
            return _gradients(name, wide)
        results = _forward(name, wide)
    written = [wide[key] for key in written_names(name)]
    return written if name.endswith("_out") else [*results, *written]


def assert_right(name, arguments, results, expected):
    # A value that lies between two int8 steps may round the other way in float32.
    tolerance = 2e-2 if arguments.get("activations") == "int8" else 1e-4
    if name == "packed_quantize":  # a step and a half
        tolerance = 3 / len(describe(arguments["format"]).levels)
    for result, wanted in zip(results, expected, strict=True):
        if wanted is None:
            assert result.numel() == 0
            continue
        if name.endswith("_pack"):
            result = dense(result, len(wanted), arguments["format"])
        if name.endswith(("_unpack", "_quantize")):
            result = dequantized(result, arguments["format"])
        finite = wanted[wanted.isfinite()].abs()
        largest = max(finite.max().item() if finite.numel() else 0, 1)
        torch.testing.assert_close(
            result,
            wanted.to(result.dtype),
            rtol=torch.finfo(result.dtype).eps,
            atol=largest * tolerance,
            equal_nan=True,
        )


def _wide_copy(tensor):
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype).copy_(tensor)


def _forward(name, arguments):
    return as_list(OPS[name].function(**arguments))


def _gradients(name, arguments):
    upstream = [
        arguments.pop(key)
        for key in ("grad", "grad_final_state", "grad_final_cell")
        if key in arguments
    ]
    if "x" not in arguments and "data" in arguments:  # a linear op's backward is not given x
        format = arguments["format"]
        inputs = PackedMatrix(arguments["data"], format, arguments["out_features"]).in_features
        x = torch.zeros(*upstream[0].shape[:-1], inputs, dtype=torch.float64)
        arguments |= {"x": x, "activations": "float"}
    leaves = [arguments[result.name.removeprefix("grad_")] for result in schema_of(name).returns]
    present = [leaf.requires_grad_() for leaf in leaves if leaf is not None]
    total = sum(0 * leaf.sum() for leaf in present)  # an empty call may use none of them
    results = _forward(name.removesuffix("_backward"), arguments)
    for result, grad in zip(results, upstream, strict=True):
        if result is not None:
            assert result.shape == grad.shape
            total = total + (result * grad).sum()
    total.backward()
    return [None if leaf is None else leaf.grad for leaf in leaves]
