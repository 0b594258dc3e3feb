"""A packed layer's `weight` reads as the dense layer's, and refuses every change."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_near, assert_same_bits, random_rotation
from torch_cpuops import PQ2Embedding, PQ2Linear, pq2

CHANGES = {
    "in place": lambda layer: layer.weight.add_(1),
    "data in place": lambda layer: layer.weight.data.copy_(torch.ones(8, 128)),
    "data": lambda layer: setattr(layer.weight, "data", torch.ones(8, 128)),
    "item": lambda layer: layer.weight.__setitem__(0, 1.0),
    "view": lambda layer: layer.weight.T[1:].zero_(),
    "one of several views": lambda layer: layer.weight.chunk(2)[1].zero_(),
    "out": lambda layer: torch.neg(torch.ones(8, 128), out=layer.weight),
    "list": lambda layer: torch._foreach_zero_([layer.weight]),
    "init": lambda layer: nn.init.xavier_uniform_(layer.weight),
    "gradient": lambda layer: layer.weight.requires_grad_(),
    "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(8, 128))),
    "another's": lambda layer: setattr(layer, "weight", PQ2Linear(128, 8).weight),
}


@pytest.fixture
def layer():
    blocks = pq2.quantize(torch.randint(-1, 2, (8, 128)) / 4)
    return PQ2Linear.from_blocks(blocks, activations="float", rotation=random_rotation(128))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_it_reads_as_the_matrix_that_the_layer_applies(layer, mode):
    weight, expected = layer.weight, layer(torch.eye(128)).T
    with mode():
        assert_near(F.linear(torch.eye(128), weight).T, expected)
        assert_near(weight[2:].T[5].clone(), expected[2:, 5])
        assert_near(weight.double().mul_(2), expected * 2)
    for values in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert type(values) is torch.Tensor
        assert_near(values, expected)
    assert weight.tolist() == weight.numpy().tolist() == values.tolist()


def test_code_that_reads_it_is_exported(layer):
    class Reader(nn.Sequential):
        def forward(self, x):
            return x @ self[0].weight.T

    x = torch.randn(2, 128)
    assert_near(torch.export.export(Reader(layer), (x,)).module()(x), layer(x))


def test_an_embeddings_weight_has_its_dtype(layer):
    table = PQ2Embedding.from_packed(layer.packed, rotation=layer.rotation).bfloat16()
    assert_same_bits(table.weight.clone(), table(torch.arange(8)))


def test_it_is_neither_a_parameter_nor_stored(layer):
    assert isinstance(layer, nn.Linear) and not list(layer.parameters())
    assert "weight" not in layer.state_dict() and layer.to("meta").weight.is_meta


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_refused(layer, change, mode):
    with mode(), pytest.raises(RuntimeError, match=r"frozen.*dequantize\(model\)"):
        CHANGES[change](layer)
