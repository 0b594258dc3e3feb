"""ONNX Runtime and PyTorch doing the same work as our ops, at torch's thread count."""

from collections.abc import Callable

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from torch_cpuops import packed

NAME = "ONNX Runtime"


def _session(
    node: onnx.NodeProto, inputs: list[str], constants: dict[str, np.ndarray]
) -> onnxruntime.InferenceSession:
    def values(names: list[str]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in names]

    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph([node], "peer", values(inputs), values(node.output), initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _codes_and_scales(blocks: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """Unsigned codes, each in a byte, of a format whose block is a scale and then its codes."""
    raw = blocks.unflatten(1, (-1, packed.describe(format).block_bytes))
    scales, codes = raw[..., :2].contiguous().view(torch.float16)[..., 0].float(), raw[..., 2:]
    if format == "Q4_0":
        return torch.cat([codes & 15, codes >> 4], dim=-1), scales
    if format == "Q8_0":
        return codes ^ 128, scales
    return torch.stack([codes >> shift & 3 for shift in (0, 2, 4, 6)], dim=-1).flatten(2), scales


def matmul_nbits(blocks: Tensor, format: str) -> Callable[[np.ndarray], np.ndarray]:
    """`MatMulNBits` with int8 activations, on the same PQ2_0, Q4_0 or Q8_0 weights."""
    codes, scales = _codes_and_scales(blocks, format)
    (outputs, count, size), bits = codes.shape, {"PQ2_0": 2, "Q4_0": 4, "Q8_0": 8}[format]
    in_bytes = sum(codes[..., i :: 8 // bits] << i * bits for i in range(8 // bits))
    constants = {"codes": in_bytes.numpy(), "scales": scales.numpy()}
    if format == "PQ2_0":  # The others' zero points are the default.
        constants["zero_points"] = np.full((outputs, (count + 3) // 4), 0x55, np.uint8)
    sizes = {"K": count * size, "N": outputs, "bits": bits, "block_size": size, "accuracy_level": 4}
    node = helper.make_node(
        "MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **sizes
    )
    session = _session(node, ["x"], constants)
    return lambda x: session.run(None, {"x": x})[0]


def torch_int4(blocks: Tensor) -> Callable[[Tensor], Tensor]:
    """PyTorch's packed product on the same Q4_0 weights, in bfloat16, as torchao calls it."""
    codes, scales = _codes_and_scales(blocks, "Q4_0")
    weight = torch._convert_weight_to_int4pack_for_cpu(codes.flatten(1).int(), 1)
    scales_and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1).bfloat16()
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, weight, 32, scales_and_zeros)


def linear_attention(
    inputs: list[Tensor], state: Tensor, in_place: bool = False
) -> Callable[[], list[np.ndarray]]:
    """`LinearAttention`, in float32 and with a key for each value head. That is done untimed."""
    q, k, v, g, beta = inputs
    heads = v.shape[2]
    q, k = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
    tensors = {"q": q.flatten(2), "k": k.flatten(2), "v": v.flatten(2), "state": state}
    feed = {name: x.float().numpy().copy() for name, x in {**tensors, "g": g, "beta": beta}.items()}
    options = {"q_num_heads": heads, "kv_num_heads": heads, "update_rule": "gated_delta"}
    node = helper.make_node(
        "LinearAttention", list(feed), ["out", "final"], domain="com.microsoft", **options
    )
    session = _session(node, list(feed), {})
    if not in_place:
        return lambda: session.run(None, feed)

    # Its quickest way to decode: every buffer bound beforehand, and the state overwritten.
    results = {"out": np.empty_like(feed["v"]), "final": feed["state"]}
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    for name, array in results.items():
        binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))

    def step(_kept_alive: object = feed) -> list[np.ndarray]:
        session.run_with_iobinding(binding)
        return list(results.values())

    return step
