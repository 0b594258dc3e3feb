"""The right answer to a raw op's call, from the float64 composites and autograd. No kernel runs."""

import torch

import torch_cpuops as cpuops
from tests.misuse.calls import as_list, map_tensors, schema_of, written_names
from torch_cpuops import pq2
from torch_cpuops.delta_rule.net_step import delta_net_step
from torch_cpuops.pq2.gemm import gemm
from torch_cpuops.pq2.packing import check_header, check_size, dense_rows
from torch_cpuops.pq2.rotation import check_rotation, hadamard
from torch_cpuops.widened import widened_linear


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
    rounds = arguments.get("activations") == "int8"
    for result, wanted in zip(results, expected, strict=True):
        if wanted is None:
            assert result.numel() == 0
            continue
        if name == "pq2_pack":
            result = _dense(result, len(wanted))
        if name == "pq2_unpack":
            result = pq2.dequantize(result)
        finite = wanted[wanted.isfinite()].abs()
        largest = max(finite.max().item() if finite.numel() else 0, 1)
        torch.testing.assert_close(
            result,
            wanted.to(result.dtype),
            rtol=torch.finfo(result.dtype).eps,
            atol=largest * (2e-2 if rounds else 1e-4),
            equal_nan=True,
        )


def _wide_copy(tensor):
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype).copy_(tensor)


def _forward(name, arguments):
    function = _UNEXPORTED.get(name) or getattr(cpuops, name.removesuffix("_out"))
    return as_list(function(**arguments))


def _gradients(name, arguments):
    upstream = [arguments.pop(key) for key in ("grad", "grad_final_state") if key in arguments]
    if name == "pq2_gemm_backward":  # it is linear, so the op is not given x
        inputs = pq2.PackedWeight(arguments["data"], arguments["out_features"]).in_features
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


def _dense(data, out_features):
    packed = pq2.PackedWeight(data, out_features)
    check_size(packed)
    check_header(packed)
    return dense_rows(packed, torch.arange(out_features))


def _project(x, data, out_features, bias, **options):
    return [gemm(x, *layer, **options) for layer in zip(data, out_features, bias, strict=True)]


def _embedding(indices, data, num_embeddings, dtype, signs, block_size):
    table = _dense(data, num_embeddings).double()
    check_rotation(signs, block_size, table.shape[1])
    rows = torch.nn.functional.embedding(indices, table)
    return rows if signs is None else hadamard(rows, block_size) * signs


def _mlp(x, activation, beta, linear_beta, activations, **layers):
    def linear(x, part, outputs, rotation=""):
        matrix = (layers[f"{part}_data"], layers[outputs], layers[f"{part}_bias"])
        signs, block_size = layers[f"{rotation}signs"], layers[f"{rotation}block_size"]
        return gemm(x, *matrix, activations, signs, block_size)

    gate, up = linear(x, "gate", "hidden_features"), linear(x, "up", "hidden_features")
    if activation == "silu":
        hidden = cpuops.silu_and_mul(gate, up)
    elif activation == "situ":
        hidden = cpuops.situ_glu(gate, up, beta=beta, linear_beta=linear_beta)
    else:
        hidden = cpuops.gelu_and_mul(gate, up, approximate=activation.removeprefix("gelu_"))
    return linear(hidden, "down", "out_features", "down_")


_UNEXPORTED = {
    "widened_linear": widened_linear,
    "delta_net_step": delta_net_step,
    "pq2_pack": pq2.dequantize,
    "pq2_unpack": _dense,
    "pq2_gemm": gemm,
    "pq2_project": _project,
    "pq2_embedding": _embedding,
    "pq2_mlp": _mlp,
}
