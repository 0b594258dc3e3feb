import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import torch_cpuops as cpuops
from tests import oracles
from tests.pairwise import pairwise
from tests.support import (
    BACKENDS,
    DTYPES,
    ISAS,
    OpsCalled,
    assert_gradients_near,
    assert_near,
    assert_same_bits,
    random_rotation,
    ternary,
    ternary_linear,
    threads,
)
from torch_cpuops import PQ2MLP, PQ2Embedding, PQ2Linear, pq2


def test_from_linear_is_a_drop_in(backend):
    linear, x = nn.Linear(256, 20), torch.randn(2, 3, 256)
    linear.weight.data = ternary(20, 256)[1].float()
    assert_near(PQ2Linear.from_linear(linear, activations="float")(x), linear(x))
    with pytest.raises(ValueError, match="not ternary"):
        PQ2Linear.from_linear(nn.Linear(256, 20))


def test_a_new_layer_is_zero():
    assert not PQ2Linear(128, 5)(torch.randn(2, 128)).any()


def _through_safetensors(layer):
    fresh = PQ2Linear(256, 20)
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    return fresh


def _through_torch_save(layer):
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    fresh = PQ2Linear(256, 20, device="meta")
    fresh.load_state_dict(torch.load(file, weights_only=True), assign=True)
    return fresh


def _through_to_empty(layer):
    fresh = PQ2Linear(256, 20, device="meta").to_empty(device="cpu")
    fresh.load_state_dict(layer.state_dict())
    return fresh


def _through_pickle(layer):
    return pickle.loads(pickle.dumps(layer))


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize(
    "trip",
    [_through_safetensors, _through_torch_save, _through_to_empty, _through_pickle, copy.deepcopy],
)
def test_round_trips(trip, rotated):
    layer = ternary_linear(256, 20, rotation=random_rotation(256) if rotated else None)
    x, twin = torch.randn(3, 256), trip(layer)
    assert_same_bits(twin(x), layer(x))
    assert twin.rotation == layer.rotation
    assert twin.packed.data.data_ptr() != layer.packed.data.data_ptr()
    assert twin.packed.data.untyped_storage().nbytes() == layer.packed.data.nbytes


def test_what_is_stored_is_blocks_and_not_the_kernels_layout():
    blocks = ternary(20, 256)[0]
    layer = PQ2Linear.from_blocks(blocks, torch.ones(20), rotation=random_rotation(256))
    assert list(layer.state_dict()) == ["blocks", "bias", "rotation_signs", "rotation_block_size"]
    assert_same_bits(layer.state_dict()["blocks"], blocks)
    assert bytes(blocks.flatten().tolist()) in pickle.dumps(layer)
    assert b"PQ2T" not in pickle.dumps(layer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rotation_signs": None, "rotation_block_size": None}, "saved without one"),
        ({"rotation_block_size": None}, "needs both"),
        ({"rotation_signs": torch.ones(128)}, r"signs must have shape \[K\] = \[256\]"),
        ({"blocks": torch.zeros(21, 68, dtype=torch.uint8)}, r"shape \[20, 256\], got \[21, 256\]"),
        ({"blocks": torch.zeros(20, 68)}, "must be uint8"),
    ],
)
def test_a_refused_state_leaves_the_layer_as_it_was(change, message):
    layer, other = (ternary_linear(256, 20, rotation=random_rotation(256)) for _ in range(2))
    state = {key: v for key, v in {**other.state_dict(), **change}.items() if v is not None}
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_same_bits(layer.state_dict(), before)


def test_missing_blocks_are_reported():
    assert PQ2Linear(128, 4).load_state_dict({}, strict=False).missing_keys == ["blocks", "bias"]


@pytest.mark.parametrize("trip", [_through_pickle, copy.deepcopy])
def test_tied_layers_stay_tied(trip):
    embedding = PQ2Embedding.from_blocks(ternary(50, 128)[0])
    model = trip(nn.Sequential(embedding, PQ2Linear.from_packed(embedding.packed)))
    model.load_state_dict(model.state_dict())
    assert model[0].packed.data is model[1].packed.data


def test_to_dtype_leaves_the_weights_alone(dtype):
    layer, x = ternary_linear(128, 9, rotation=random_rotation(128)), torch.randn(2, 128).to(dtype)
    expected = cpuops.pq2_gemm(x, layer.packed, layer.bias.to(dtype), rotation=layer.rotation)
    assert_same_bits(layer.to(dtype)(x), expected)


@pairwise(backend=BACKENDS, dtype=DTYPES, rotated=[False, True])
def test_embedding(backend, dtype, rotated):
    blocks, weight = ternary(70, 256)
    rotation = random_rotation(256) if rotated else None
    table = weight @ oracles.rotation_matrix(64, rotation.signs).T if rotated else weight
    layer = PQ2Embedding.from_blocks(blocks, rotation=rotation).to(dtype)
    for indices in (torch.randperm(70).view(7, 10).T, torch.tensor(3).int(), torch.zeros(0).long()):
        assert layer(indices).dtype == dtype
        assert_near(layer(indices), table[indices])
    for index in (-1, 70):
        with pytest.raises(IndexError):
            layer(torch.tensor([index]))


@pytest.mark.parametrize("rows", [1, 2, 100])
def test_project_shares_one_call_where_it_can(isa, rows):
    rotation, x = random_rotation(256), torch.randn(rows, 256)
    layers = [
        ternary_linear(256, n, bias=n > 20, rotation=copy.deepcopy(rotation)) for n in (70, 16, 130)
    ]
    unrotated = ternary_linear(256, 8)
    for group, calls in (
        (layers, ["packed_project"]),
        ([*layers, unrotated], ["packed_linear"] * 4),
    ):
        with torch.no_grad(), OpsCalled() as called:
            results = pq2.project(x, group)
        assert called.names == calls
        assert_same_bits(results, tuple(layer(x) for layer in group))
    assert pq2.project(x, layers)[0].requires_grad


ACTIVATIONS = {
    "silu": (cpuops.SiluAndMul(), oracles.silu_and_mul),
    "situ": (cpuops.SituGLU(0.5, 2.0), lambda gate, up: oracles.situ_glu(gate, up, 0.5, 2.0)),
    "gelu": (cpuops.GeluAndMul("quick"), lambda gate, up: oracles.gelu_and_mul(gate, up, "quick")),
}


def mlp_of(activation="silu", rotated=False, **options):
    first, second = (random_rotation(k) if rotated else None for k in (128, 384))
    gate, up = (ternary_linear(128, 384, rotation=first, **options) for _ in range(2))
    down = ternary_linear(384, 50, rotation=second, **options)
    return PQ2MLP(gate, up, down, ACTIVATIONS[activation][0])


@pairwise(
    isa=ISAS, activation=list(ACTIVATIONS), activations=["int8", "float"], rotated=[False, True]
)
def test_fused_mlp_has_the_bits_of_its_parts(isa, activation, activations, rotated):
    mlp = mlp_of(activation, rotated, activations=activations)
    for rows in (0, 1, 2, 5, 600):
        x = torch.randn(rows, 128).bfloat16().float()
        with OpsCalled() as called:
            result = mlp(x)
        assert called.names == ["packed_mlp"]
        assert_same_bits(result, mlp.down_proj(mlp.activation(mlp.gate_proj(x), mlp.up_proj(x))))
        assert_same_bits(mlp(x.bfloat16()), result.bfloat16())


def test_wide_ternary_layers_fuse_with_the_same_bits(isa):
    shapes = ((2432, 128), (2432, 128), (16, 128), (2100, 2432))
    gate, up, narrow, down = (PQ2Linear.from_blocks(ternary(*s, codes=3)[0]) for s in shapes)
    mlp, x = PQ2MLP(gate, up, down, cpuops.SiluAndMul()), torch.randn(140, 128)
    with threads(1):
        results = mlp(x), pq2.project(x, [narrow, gate])
    assert_same_bits(results[0], torch.cat([mlp(few) for few in x.split(9)]))
    assert_same_bits(results[1], (narrow(x), gate(x)))


@pairwise(
    isa=ISAS,
    dtype=DTYPES,
    activation=list(ACTIVATIONS),
    case=[("int8", False, 3), ("float", True, 3), ("int8", False, 600)],
)
def test_mlp_gradients(isa, dtype, activation, case):
    activations, rotated, rows = case
    mlp = mlp_of(activation, rotated, activations=activations)
    parts = dict(list(mlp.named_children())[:3])

    def ours(x, *biases):
        named = {f"{name}.bias": bias for name, bias in zip(parts, biases, strict=True)}
        return torch.func.functional_call(mlp, named, x)

    def dense(part, x, bias):
        x = x @ oracles.rotation_matrix(64, part.signs) if rotated else oracles.int8_activations(x)
        return x @ pq2.dequantize(pq2.unpack(part.packed), torch.float64).T + bias

    def oracle(x, gate_bias, up_bias, down_bias):
        halves = dense(mlp.gate_proj, x, gate_bias), dense(mlp.up_proj, x, up_bias)
        return dense(mlp.down_proj, ACTIVATIONS[activation][1](*halves), down_bias)

    inputs = [torch.randn(rows, 128), *(part.bias for part in parts.values())]
    assert_gradients_near(ours, oracle, *(x.to(dtype) for x in inputs))


@pytest.mark.parametrize("part", ["gate_proj", "up_proj", "down_proj", "activation"])
def test_mlp_does_not_fuse_past_a_hook_or_a_wrapper(part):
    x = torch.randn(2, 128)
    hooked, wrapped = copy.deepcopy(mlp_of()), copy.deepcopy(mlp_of())
    getattr(hooked, part).register_forward_hook(lambda module, inputs, out: out * 0)
    original = getattr(wrapped, part)
    original.forward = lambda *inputs, forward=original.forward: forward(*inputs) * 0
    for mlp in (hooked, wrapped):
        expected = mlp.down_proj.bias * (part != "down_proj")
        assert_same_bits(mlp(x), expected.expand(2, 50))


def test_functional_call_cannot_ignore_the_blocks():
    layer, other = (ternary_linear(128, 4) for _ in range(2))
    with pytest.raises(ValueError, match="blocks cannot be assigned"):
        torch.func.functional_call(layer, other.state_dict(), torch.randn(128))


def test_an_ensemble_under_vmap():
    layers, x = [ternary_linear(128, 4) for _ in range(3)], torch.randn(2, 128)
    call = torch.vmap(lambda state: torch.func.functional_call(layers[0], state, x))
    assert_near(call(torch.func.stack_module_state(layers)), torch.stack([f(x) for f in layers]))


def test_a_layer_can_be_built_from_fake_tensors():
    with FakeTensorMode():
        layer = PQ2Linear(128, 4, rotation=pq2.Rotation(64, torch.ones(128)))
        assert layer(torch.randn(2, 128)).shape == (2, 4)


def test_fusion_notices_changed_signs_and_dtypes():
    mlp, x = copy.deepcopy(mlp_of(rotated=True)), torch.randn(2, 128)
    for change in (
        lambda: setattr(mlp.up_proj, "rotation", random_rotation(128)),
        mlp.down_proj.double,
    ):
        change()
        assert_same_bits(mlp(x), mlp.down_proj(mlp.activation(mlp.gate_proj(x), mlp.up_proj(x))))
        mlp.up_proj.rotation = mlp.gate_proj.rotation


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_owns_what_it_loads_unless_assigned(assign):
    layer, x = ternary_linear(128, 8, rotation=random_rotation(128)), torch.randn(2, 128)
    saved = copy.deepcopy(layer.state_dict())
    layer.load_state_dict(saved, assign=assign)
    before = layer(x)
    for tensor in saved.values():
        tensor.neg_()
    assert torch.equal(layer(x), before) != assign
