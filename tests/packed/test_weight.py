"""A packed layer's `weight` acts as the dense layer's, or refuses."""

import copy
import ctypes
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import nn
from torch.nn.utils import prune

from tests.blocks import FORMATS, random_matrix
from tests.support import assert_near, assert_same_bits, random_rotation
from torch_cpuops import PackedEmbedding, PackedExperts, PackedLinear, PQ2Linear, packed, pq2

each_mode = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
NEW = torch.randn(8, 128, generator=torch.Generator().manual_seed(0)) / 4


def add_to_data(layer):
    layer.weight.data += NEW


WRITES = {
    "in place": lambda layer: layer.weight.mul_(0.01),
    "data in place": add_to_data,
    "data copied": lambda layer: layer.weight.data.copy_(NEW),
    "data": lambda layer: setattr(layer.weight, "data", NEW.clone()),
    "item": lambda layer: layer.weight.__setitem__(0, 1.0),
    "rows": lambda layer: layer.weight.detach().index_copy_(0, torch.tensor([5, 1]), NEW[:2]),
    "view": lambda layer: layer.weight.T[1:].zero_(),
    "one of several views": lambda layer: layer.weight.chunk(2)[1].neg_(),
    "from itself": lambda layer: layer.weight[0].add_(layer.weight[1]),
    "out": lambda layer: torch.neg(NEW, out=layer.weight),
    "list": lambda layer: torch._foreach_zero_([layer.weight]),
    "init": lambda layer: nn.init.eye_(layer.weight),
    "state dict": lambda layer: layer.load_state_dict({"weight": NEW}),
}
REFUSED = {
    "gradient": lambda layer: layer.weight.requires_grad_(),
    "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(NEW)),
    "another shape": lambda layer: setattr(layer.weight, "data", torch.ones(9, 128)),
    "resize": lambda layer: layer.weight.resize_(4, 128),
    "transpose": lambda layer: layer.weight.t_(),
}


def through_data(weight):
    dense = nn.Linear(128, 8)
    dense.weight.data = weight.data
    return dense.weight.sum()


POINTERS = {
    "data": through_data,
    "dlpack": lambda weight: torch.from_dlpack(weight).sum(),
    "capsule": lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight)).sum(),
    "apply": lambda weight: weight.apply_(abs),
    "map": lambda weight: torch.ones(8, 128).map_(weight, max),
    "storage": lambda weight: torch.empty(0).set_(weight.untyped_storage()).sum(),
    "storage's bytes": lambda weight: weight.untyped_storage()[0],
    "subclass": lambda weight: torch.Tensor._make_subclass(nn.Parameter, weight[1]).sum(),
    "address": lambda weight: ctypes.string_at(weight.data_ptr(), weight.nbytes),
    "safetensors": lambda weight: save({"weight": weight}),
    "bits": lambda weight: weight.view(torch.int32),
}


@pytest.fixture
def layer():
    blocks = pq2.quantize(torch.randint(-1, 2, (8, 128)) / 4)
    return PQ2Linear.from_blocks(blocks, activations="float", rotation=random_rotation(128))


def applied(layer):
    """The matrix, as the kernel shows it."""
    return layer(torch.eye(layer.in_features)).T


@each_mode
def test_it_reads_as_the_matrix_that_the_layer_applies(layer, mode):
    weight, expected = layer.weight, applied(layer)
    with mode():
        assert_near(F.linear(torch.eye(128), weight).T, expected)
        assert_near(weight[2:].T[5].clone(), expected[2:, 5])
        assert_near(weight.T.reshape(-1)[7:300:9] + 0, expected.T.reshape(-1)[7:300:9])
        assert_near(weight[[-1, 2]], expected[[-1, 2]])
        assert_near(F.embedding(torch.tensor([[3]]), weight), expected[None, 3:4])
        assert_near(weight.double().mul_(2), expected * 2)
        assert weight[:0].sum() == 0
    for values in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), weight):
        assert_near(values.clone(), expected)
    assert f"{weight[1, 2]:.3f}" == f"{expected[1, 2]:.3f}"
    assert weight.tolist() == weight.numpy().tolist() == weight.clone().tolist()
    assert_same_bits(pickle.loads(pickle.dumps(weight[3])), weight[3].clone())


def test_a_row_holds_and_expands_only_itself(monkeypatch):
    blocks, values = random_matrix("Q4_0", 1000, 64)
    weight = PackedEmbedding.from_blocks(blocks, "Q4_0").weight
    expanded, stock = [], packed.functions.embedding

    def counted(indices, *rest):
        expanded.append(len(indices))
        return stock(indices, *rest)

    monkeypatch.setattr(packed.functions, "embedding", counted)
    rows = [weight[i] for i in range(10)]
    assert not expanded
    assert_same_bits(torch.stack(rows), values[:10].float())
    assert expanded == [1] * 10


def test_code_that_reads_it_is_exported_and_compiled(layer):
    class Reader(nn.Sequential):
        def forward(self, x):
            return x @ self[0].weight.T

    x, file = torch.randn(2, 128), io.BytesIO()
    torch.export.save(torch.export.export(Reader(layer), (x,)), file)
    file.seek(0)
    assert_near(torch.export.load(file).module()(x), layer(x))
    assert_near(torch.compile(Reader(layer), backend="aot_eager", fullgraph=True)(x), layer(x))


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.type(torch.bfloat16),
        lambda model: model.bfloat16(),
        lambda model: [setattr(p, "data", p.data.bfloat16()) for p in model.parameters()],
    ],
)
def test_it_is_a_parameter_with_the_models_dtype(layer, cast):
    table = PackedEmbedding.from_matrix(layer.matrix, rotation=layer.rotation)
    layer.weight, blocks = table.weight, layer.blocks
    model = nn.Sequential(table, layer)
    cast(model)
    (weight,) = model.parameters()
    assert weight is layer.weight is table.weight and not weight.requires_grad
    assert weight.dtype == model(torch.arange(8)).dtype == torch.bfloat16
    assert_same_bits(weight.clone(), table(torch.arange(8)))
    assert_same_bits(layer.blocks, blocks)
    assert "weight" not in layer.state_dict()
    assert model.to("meta")[0].weight is layer.weight and layer.weight.is_meta


def test_sharing_its_memory_shares_the_matrix(layer):
    expected = applied(layer)
    assert layer.weight.share_memory_().is_shared() and layer.matrix.data.is_shared()
    assert_same_bits(applied(layer), expected)
    assert PQ2Linear(128, 8).share_memory().matrix.data.is_shared()


@pytest.mark.parametrize("use", POINTERS)
def test_it_gives_no_pointer(layer, use):
    with pytest.raises((RuntimeError, TypeError, BufferError)):
        POINTERS[use](layer.weight)


@each_mode
@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_the_matrix(layer, write, mode):
    dense, row = nn.Linear(128, 8, bias=False), layer.weight[1]
    dense.weight.data = applied(layer).contiguous()
    with mode():
        for each in (layer, dense):
            WRITES[write](each)
    assert layer.format == "Q8_0" and layer.rotation is not None
    assert (applied(layer) - dense.weight).norm() <= 0.01 * dense.weight.norm() + 1e-6
    if write not in ("data", "state dict"):  # which give it other memory
        assert_near(row.clone(), applied(layer)[1])


def test_its_old_data_can_be_put_back(layer):
    before, old = layer.blocks, layer.weight.data
    layer.weight.data = NEW
    layer.weight.detach().data = 2 * NEW
    assert (applied(layer) - NEW).norm() < 0.01 * NEW.norm()
    layer.weight.data = old
    assert_same_bits(layer.blocks, before)


def test_torchs_pruning(layer):
    expected = applied(layer) * (NEW > 0)
    prune.custom_from_mask(layer, "weight", NEW > 0)
    layer.load_state_dict(layer.state_dict())
    assert_near(applied(layer), expected)
    assert "in_features=128" in repr(layer)


@each_mode
@pytest.mark.parametrize("change", REFUSED)
def test_what_it_cannot_do_is_refused(layer, change, mode):
    before = applied(layer)
    with mode(), pytest.raises(RuntimeError, match=r"dequantize\(model\)"):
        REFUSED[change](layer)
    assert_same_bits(applied(layer), before)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_value_that_no_block_holds_changes_nothing(layer, value):
    before = layer.blocks
    with pytest.raises(ValueError, match="must be finite"):
        layer.weight[7, 3] = value
    assert_same_bits(layer.blocks, before)


def test_writing_its_own_values_keeps_the_format(layer, dtype):
    before = layer.to(dtype).blocks
    layer.weight.copy_(layer.weight.clone())
    assert_same_bits(layer.blocks, before)


@pytest.mark.parametrize("format", FORMATS)
def test_a_change_far_under_a_step_survives_and_comes_off_again(format):
    blocks, values = random_matrix(format, 256, 512)
    layer = PackedLinear.from_blocks(blocks, format)
    layer.weight[0, 0] += 0.01  # so that it is Q8_0, and all later error is the change's
    old = layer.weight.clone()
    assert (old - values)[1:].norm() < 0.01 * values.norm()
    steps = old.view(256, -1, 32).abs().amax(-1, keepdim=True).expand(-1, -1, 32).flatten(1) / 127
    signs = torch.randn(256, 1).sign() * torch.randn(512).sign()
    layer.weight.add_(0.05 * steps * signs)
    moved = ((layer.weight - old) / steps).nan_to_num(0)[steps > 0]
    assert (moved * signs[steps > 0]).mean() == pytest.approx(0.05, rel=0.1)
    assert moved.square().mean() < 0.1  # one code in twenty has moved, and little else
    layer.weight.sub_(0.05 * steps * signs)
    assert (layer.weight == old).float().mean() > 0.9  # but for blocks that took a new scale


def test_a_small_change_that_is_repeated_adds_up():
    layer = PackedLinear.from_linear(nn.Linear(256, 64), "Q4_0")
    old = layer.weight.clone()
    step = old.abs().max() / 127
    for _ in range(20):
        layer.weight.add_(0.05 * step)
    moved = (layer.weight - old) / step
    assert moved.mean() == pytest.approx(1, abs=0.05) and moved.std() < 1.2


def test_pruning_gives_exact_zeros():
    layer = PackedLinear.from_linear(nn.Linear(256, 64), "Q4_0")
    kept = layer.weight.abs() > 0.01
    layer.weight.mul_(kept)
    assert torch.equal(layer.weight != 0, kept)


def test_a_stack_of_experts_is_read_and_written():
    stacks = [packed.quantize(torch.randn(3, 32, 64), "Q4_0") for _ in range(2)]
    down = packed.quantize(torch.randn(3, 64, 32), "Q4_0")
    experts = PackedExperts.from_blocks(*((blocks, "Q4_0") for blocks in (*stacks, down)))
    weight, expected = experts.down_weight, packed.dequantize(down, "Q4_0")
    assert_same_bits(weight[1:, 60:].clone(), expected[1:, 60:])
    weight[1] *= 2
    expected[1] *= 2
    assert_near(packed.dequantize(packed.unpack(experts.stacks[2]), "Q8_0"), expected, 1e-3)


def test_a_dense_tensor_that_is_swapped_in_is_used(layer):
    x = torch.randn(2, 128)
    assert_near(torch.func.functional_call(layer, {"weight": NEW}, x), x @ NEW.T)
    total = torch.func.grad(lambda state: torch.func.functional_call(layer, state, x).sum())
    assert_near(total(dict(layer.named_parameters()))["weight"], x.sum(0).expand(8, -1))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("shares", ["weight", "matrix"])
def test_ties_survive_assignment_unless_the_layers_were_saved_apart(shares, device):
    def tied(blocks):
        table = PackedEmbedding.from_blocks(blocks, "Q4_0")
        head = PackedLinear.from_matrix(table.matrix)
        if shares == "weight":
            head.weight = table.weight
        return nn.Sequential(table, head)

    first, second = (random_matrix("Q4_0", 8, 64)[0] for _ in range(2))
    model, state = tied(first.to(device)), tied(second).state_dict()
    model.load_state_dict(state, assign=True)
    assert model[0].matrix.data is model[1].matrix.data
    assert (model[0].weight is model[1].weight) == (shares == "weight")
    assert_same_bits(model.state_dict(), state)
    model.load_state_dict(state | {"1.blocks": first})
    assert_same_bits([layer.blocks for layer in model], [second, first])
