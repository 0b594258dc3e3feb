"""Packed layers under torch's own `ColwiseParallel` and `RowwiseParallel`."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_cpuops as cpuops
from tests.blocks import random_blocks, weights_of
from tests.support import assert_near, assert_same_bits, random_rotation
from torch_cpuops import PackedEmbedding, PackedLinear, packed

from .op_checks import spread


def styles():
    """Each takes and gives whole tensors."""
    whole = Replicate()
    return ColwiseParallel(output_layouts=whole), RowwiseParallel(input_layouts=whole)


def split_copy(layer, mesh, style, **options):
    return parallelize_module(copy.deepcopy(layer), mesh, style, **options)


def random_linear(format, outputs, inputs, **options):
    blocks = random_blocks(format, outputs, inputs)
    return PackedLinear.from_blocks(blocks, format, torch.randn(outputs), **options)


def assert_computes(layer, reference, inputs):
    """Results, and the gradients of the input and the bias."""
    x, seed = torch.randn(2, 3, inputs, requires_grad=True), torch.randn(2, 3, layer.out_features)
    out, answer = layer(x), reference(x)
    assert_near(out, answer)
    grad_x, grad_bias = torch.autograd.grad(out, (x, layer.bias), seed)
    assert_near(grad_x, torch.autograd.grad(answer, x, seed.to(answer.dtype))[0])
    assert_near(grad_bias.full_tensor(), seed.double().sum((0, 1)))


def check_each_format_splits_both_ways(mesh):
    """With an odd count of rows, and of blocks, so that the cut falls inside one."""
    cases = [(format, 5, 3 * packed.describe(format).block_weights) for format in packed.FORMATS]
    cases += [("R8", 6, 7), ("R8", 1, 256), ("R8", 5, 300), ("R8", 4, 520)]
    for format, outputs, inputs in cases:
        whole = random_linear(format, outputs, inputs, activations="float")
        weight = weights_of(whole.blocks, format).double()
        for style in styles():
            layer = split_copy(whole, mesh, style)
            assert_computes(layer, lambda x: x.double() @ weight.T + whole.bias, inputs)  # noqa: B023
            assert_same_bits(layer.blocks.full_tensor(), whole.blocks)


def check_int8_and_rotations_match_one_process(mesh):
    for whole in (
        random_linear("Q4_K", 1, 768),
        random_linear("Q8_0", 6, 256, rotation=random_rotation(256)),
        random_linear("Q8_0", 6, 192, rotation=random_rotation(192), activations="float"),
        cpuops.PQ2Linear.from_blocks(random_blocks("PQ2_0", 6, 256), torch.randn(6)),
    ):
        for style in styles():
            layer = split_copy(whole, mesh, style)
            assert isinstance(layer, type(whole))
            assert_computes(layer, whole, whole.in_features)


def check_embeddings_split_both_ways(mesh):
    indices = torch.tensor([[0, 6, 3], [4, 4, 1]])
    for format, rotation in (("Q4_0", None), ("Q4_0", random_rotation(192)), ("R8", None)):
        blocks = random_blocks(format, 7, 192)
        whole = PackedEmbedding.from_blocks(blocks, format, rotation=rotation)
        for style in styles():
            layer = split_copy(whole, mesh, style)
            assert_same_bits(layer(indices), whole(indices))
            assert_same_bits(layer(indices[:1, :1]), whole(indices[:1, :1]))
            with pytest.raises(IndexError, match="7"):
                layer(torch.tensor([7]))


def check_the_source_rank_gives_the_weights(mesh):
    layers = [random_linear("Q8_0", 4, 128, rotation=random_rotation(128)) for _ in range(2)]
    for source, style in enumerate(styles()):
        layer = split_copy(layers[mesh.get_local_rank()], mesh, style, src_data_rank=source)
        assert_computes(layer, layers[source], 128)


def check_state_dicts_are_the_whole_layers(mesh):
    for formats in (("Q4_0", "Q4_0"), ("R8", "R8"), ("Q8_0", "R8")):
        assert_loads(
            mesh, *(random_linear(f, 5, 192, rotation=random_rotation(192)) for f in formats)
        )


def assert_loads(mesh, old, new):
    old.activations = new.activations = "float"
    for style in styles():
        layer = split_copy(old, mesh, style)
        for other in styles():
            state = split_copy(new, mesh, other).state_dict()
            gathered = {
                k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()
            }
            assert_same_bits(gathered, new.state_dict())
        layer.load_state_dict(state | {"bias": spread(mesh, new.bias.data, layer.bias.placements)})
        assert_computes(layer, new, 192)
        with pytest.raises(RuntimeError, match=r"shape \[5, 192\]"):
            layer.load_state_dict(layer.state_dict() | {"blocks": new.blocks[:3]})
        assert_computes(layer, new, 192)


def check_replicated_layers_take_split_rows(mesh):
    whole, x = random_linear("Q8_0", 5, 64), torch.randn(4, 64)
    layer = distribute_module(copy.deepcopy(whole), mesh)
    assert_same_bits(layer(spread(mesh, x, Shard(0))).full_tensor(), whole(x))
    assert_same_bits(layer.state_dict()["blocks"], whole.blocks)


def check_misuse_of_a_split_layer(mesh):
    layer = parallelize_module(random_linear("Q8_0", 4, 128), mesh, RowwiseParallel())
    with pytest.raises(ValueError, match="split already"):
        parallelize_module(layer, mesh, ColwiseParallel())
    with pytest.raises(ValueError, match="128 features"):
        layer(torch.randn(2, 128))
    assert layer.weight.shape == (4, 128)
    with pytest.raises(RuntimeError, match="full_tensor"):
        layer.weight.sum()
    dense = parallelize_module(nn.Linear(4, 6), mesh, ColwiseParallel())
    assert dense.weight.to_local().shape == (3, 4)
