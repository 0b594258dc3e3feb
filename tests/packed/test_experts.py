"""`packed_experts`, against a float64 loop over tokens with the `gguf` package's weights."""

import copy
import pickle
from functools import partial
from itertools import pairwise as neighbours

import pytest
import torch

import torch_cpuops as cpuops
from tests import oracles
from tests.blocks import FORMATS, random_blocks, random_matrix
from tests.pairwise import pairwise
from tests.support import (
    BACKENDS,
    DTYPES,
    OpsCalled,
    assert_gradients_near,
    assert_near,
    assert_same_bits,
    jobs_of,
    threads,
)
from torch_cpuops import packed

CURVES = {
    "silu": oracles.silu_and_mul,
    "situ": oracles.situ_glu,
    "gelu": oracles.gelu_and_mul,
    "gelu_tanh": partial(oracles.gelu_and_mul, approximate="tanh"),
    "relu": lambda gate, up: gate.clamp(min=0) * up,
    "relu2": lambda gate, up: gate.clamp(min=0) ** 2 * up,
    "sigmoid": lambda gate, up: up / (1 + (-gate).exp()),
    "tanh": lambda gate, up: 4 * (gate / 4).tanh() * up,
}


class Mixture:
    def __init__(self, formats=("Q4_K", "PQ2_0", "Q5_0"), count=5, sizes=(256, 96, 70)):
        inputs, hidden, outputs = sizes
        self.count, self.inputs, self.stacks, self.dense = count, inputs, [], []
        shapes = [(hidden, inputs), (hidden, inputs), (outputs, hidden)]
        for format, (rows, columns) in zip(formats, shapes, strict=True):
            blocks, weight = random_matrix(format, count * rows, columns)
            self.stacks.append(packed.pack(blocks.view(count, rows, -1), format))
            self.dense.append(weight.view(count, rows, columns))

    def route(self, tokens, top_k=3):
        x, weights = torch.randn(tokens, self.inputs), torch.rand(tokens, top_k)
        return x, torch.randint(self.count, (tokens, top_k)), weights

    def __call__(self, x, indices, weights, **options):
        return cpuops.packed_experts(x, *self.stacks, indices, weights, **options)

    def oracle(self, x, indices, weights, activation="silu"):
        gate, up, down = self.dense
        rows = [x.new_zeros(down.shape[1], dtype=torch.float64) for _ in x]
        for t, row in enumerate(x.double()):
            for e, weight in zip(indices[t], weights[t].double(), strict=True):
                rows[t] = rows[t] + weight * (
                    down[e] @ CURVES[activation](gate[e] @ row, up[e] @ row)
                )
        return torch.stack(rows)


@pairwise(shift=range(len(FORMATS)), backend=BACKENDS, tokens=[1, 4, 23], activation=list(CURVES))
def test_every_format_in_every_stack(shift, backend, tokens, activation):
    formats = [FORMATS[(shift + step) % len(FORMATS)] for step in (0, 3, 7)]
    mixture = Mixture(formats, sizes=(256, 256, 70))
    routed = mixture.route(tokens)
    expected = mixture.oracle(*routed, activation)
    with OpsCalled() as recorder:
        assert_near(mixture(*routed, activation=activation, activations="float"), expected)
    assert recorder.names == ([] if backend == "composite" else ["packed_experts"])
    assert (mixture(*routed, activation=activation) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_int8_gives_the_bits_of_each_experts_mlp_summed_in_order(isa, tokens):
    mixture = Mixture()
    x, indices, weights = mixture.route(tokens, top_k=4)
    mlps = [
        cpuops.PackedMLP(
            *(cpuops.PackedLinear.from_matrix(s._replace(data=s.data[e])) for s in mixture.stacks),
            cpuops.SiluAndMul(),
        )
        for e in range(mixture.count)
    ]
    each = torch.stack([mlp(x) for mlp in mlps], dim=1)[torch.arange(tokens)[:, None], indices]
    assert_same_bits(mixture(x, indices, weights), sum((each * weights[..., None]).unbind(1)))


ROUTES = {
    "some experts idle": lambda t: torch.tensor([[4, 1]]).repeat(t, 1),
    "all on one": lambda t: torch.full((t, 1), 2),
    "one expert twice": lambda t: torch.tensor([[3, 0, 3]]).repeat(t, 1),
    "no experts": lambda t: torch.zeros(t, 0, dtype=torch.int32),
}


@pairwise(route=ROUTES, backend=BACKENDS, tokens=[1, 200])
def test_uneven_routing(route, backend, tokens):
    mixture, indices = Mixture(), route(tokens)
    routed = torch.randn(tokens, 256), indices, torch.rand(indices.shape)
    assert_near(mixture(*routed, activations="float"), mixture.oracle(*routed))


@pytest.mark.parametrize("index", [-1, 5, 2**40])
def test_an_index_out_of_range(backend, index):
    mixture = Mixture()
    x, indices, weights = mixture.route(3)
    indices[2, 1] = index
    with pytest.raises(IndexError, match=f"indices must be from 0 to 4, got {index}"):
        mixture(x, indices, weights)


@pytest.mark.parametrize("activations", ["int8", "float"])
def test_a_tokens_bits_depend_on_neither_the_threads_nor_the_other_tokens(isa, activations):
    mixture = Mixture(("PQ2_0", "PQ2_0", "Q8_0"), count=3, sizes=(128, 160, 20))
    x, indices, weights = mixture.route(1100, top_k=8)  # two slabs
    x[7, 3] = float("nan")
    with threads(1):
        whole = mixture(x, indices, weights, activations=activations)
    assert whole.isnan().any(1).nonzero().tolist() == [[7]]
    for count, part in ((8, slice(8, None)), (4, slice(1099, None)), (3, slice(540, 560))):
        with threads(count):
            found = mixture(x[part], indices[part], weights[part], activations=activations)
        assert_same_bits(found, whole[part])


@pairwise(backend=BACKENDS, dtype=DTYPES, tokens=[1, 19], activation=list(CURVES))
def test_gradients_reach_the_input_and_the_routing_weights(backend, dtype, tokens, activation):
    mixture = Mixture()
    x, indices, weights = mixture.route(tokens)
    assert_gradients_near(
        lambda x, w: mixture(x, indices, w, activation=activation, activations="float"),
        lambda x, w: mixture.oracle(x, indices, w, activation),
        x.to(dtype),
        weights.to(dtype),
    )


def clamped(gate, up, alpha=1.0, gate_limit=torch.inf, up_limit=torch.inf, up_offset=0.0):
    gate = gate.where(gate < gate_limit, gate_limit)
    up = up.where(up.abs() < up_limit, up.detach().sign() * up_limit)
    return gate / (1 + (-alpha * gate).exp()) * (up + up_offset)


CLAMPS = {"alpha": 1.702, "gate_limit": 0.5, "up_limit": 0.7, "up_offset": 1.0}
# The options, and the hidden values in terms of the gate and up, or of up alone.
FORMS = {
    "clamped": (CLAMPS, partial(clamped, **CLAMPS)),
    **{
        f"only {name}": ({name: value}, partial(clamped, **{name: value}))
        for name, value in CLAMPS.items()
    },
    "biased": ({}, oracles.silu_and_mul),
    "ungated relu2": ({"activation": "relu2"}, lambda up: up.clamp(min=0) ** 2),
    "ungated silu": ({}, lambda up: up * up.sigmoid()),
    "ungated situ": ({"activation": "situ"}, lambda up: 4 * (up / 4).tanh() * up.sigmoid()),
}


def biased(form, dtype=torch.float32):
    """The stacks, the options, an oracle and the mixture. The biases are strided."""
    mixture, (options, hidden) = Mixture(), FORMS[form]
    first = int(form.startswith("ungated"))
    biases = [torch.randn(5, 2 * weight.shape[1]).to(dtype)[:, ::2] for weight in mixture.dense]
    options = options | dict(
        [*zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True)][first:]
    )
    stacks = [None if first else mixture.stacks[0], *mixture.stacks[1:]]

    def oracle(x, indices, weights):
        def product(part, rows):
            return (mixture.dense[part][indices] @ rows[..., None])[..., 0] + biases[part][indices]

        values = hidden(*(product(part, x.double()[:, None]) for part in range(first, 2)))
        return (product(2, values) * weights[..., None]).sum(1)

    return stacks, options, oracle, mixture


@pairwise(form=list(FORMS), backend=BACKENDS, tokens=[1, 19], dtype=DTYPES)
def test_biases_clamps_and_no_gate(form, backend, tokens, dtype):
    stacks, options, oracle, mixture = biased(form, dtype)
    x, indices, weights = mixture.route(tokens)

    def experts(x, weights, activations="float"):
        return cpuops.packed_experts(
            x, *stacks, indices, weights, **options, activations=activations
        )

    expected = oracle(x, indices, weights)
    assert_near(experts(x, weights), expected)
    assert (experts(x, weights, "int8") - expected).norm() < 0.03 * expected.norm()
    assert_gradients_near(experts, lambda x, w: oracle(x, indices, w), x, weights)


@pytest.mark.parametrize("form", ["clamped", "ungated relu2"])
def test_the_layer_keeps_its_biases_and_options(form):
    stacks, options, _, mixture = biased(form)
    layer, routed = cpuops.PackedExperts(*stacks, **options).requires_grad_(), mixture.route(4)
    expected = cpuops.packed_experts(routed[0], *stacks, *routed[1:], **options)
    with OpsCalled() as recorder:
        assert_same_bits(layer(*routed), expected)
    assert recorder.names == ["packed_experts"]
    torch.library.opcheck(*recorder.calls[0])

    other_stacks, other_options, *_ = biased(form)
    other = cpuops.PackedExperts(*other_stacks, **other_options)
    other.load_state_dict(layer.state_dict())
    exported = torch.export.export(layer, routed).module()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for clone in (other, pickle.loads(pickle.dumps(layer)), exported, compiled):
        assert_same_bits(clone(*routed), expected)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*up_bias"):
        cpuops.PackedExperts(*stacks).load_state_dict(layer.state_dict())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("has_gate", "options", "message"),
    [
        (True, {"up_bias": torch.ones(96)}, r"up_bias must have shape .* \[5, 96\], got \[96\]"),
        (True, {"down_bias": torch.ones(5, 70, requires_grad=True)}, "down_bias requires a grad"),
        (True, {"activation": "gelu", "up_limit": 7.0}, "activation must be 'silu' to take"),
        (True, {"gate_limit": float("nan")}, "gate_limit must be between"),
        (True, {"activation": "tanh", "beta": 0.0}, "beta must be between"),
        (False, {"gate_bias": torch.ones(5, 96)}, "without a gate take no gate_bias"),
        (False, {"up_offset": 1.0}, "without a gate take no"),
    ],
)
def test_options_that_do_not_fit(backend, has_gate, options, message):
    mixture = Mixture()
    mixture.stacks[0] = mixture.stacks[0] if has_gate else None
    with pytest.raises(ValueError, match=message):
        mixture(*mixture.route(2), **options)


def test_gradients_across_slabs_equal_those_of_their_tokens_alone():
    mixture = Mixture(("Q8_0",) * 3, count=3, sizes=(32, 32, 5))

    def gradients(x, indices, weights):
        inputs = x.requires_grad_(), weights.requires_grad_()
        return torch.autograd.grad(mixture(x, indices, weights).sum(), inputs)

    routed = mixture.route(1100, top_k=8)
    alone = gradients(*(t[-3:].clone() for t in routed))
    assert_same_bits([gradient[-3:] for gradient in gradients(*routed)], list(alone))


def test_a_stack_round_trips():
    weight = torch.randn(3, 20, 64)
    blocks = packed.quantize(weight, "Q4_0")
    assert torch.equal(blocks[1], packed.quantize(weight[1], "Q4_0"))
    assert torch.equal(packed.unpack(packed.pack(blocks, "Q4_0")), blocks)
    assert torch.equal(packed.dequantize(blocks, "Q4_0")[2], packed.dequantize(blocks[2], "Q4_0"))


def test_the_layer_and_its_stored_forms():
    mixture = Mixture()
    layer, routed = cpuops.PackedExperts(*mixture.stacks, activation="situ"), mixture.route(4)
    other = cpuops.PackedExperts(*Mixture().stacks, activation="situ")
    other.load_state_dict(layer.state_dict())
    assert layer.state_dict()["down_proj.blocks"].shape == (5, 70, 66)
    for clone in (other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same_bits(clone(*routed), mixture(*routed, activation="situ"))
    with pytest.raises(RuntimeError, match=r"expected a matrix of shape \[4, 96, 256\]"):
        cpuops.PackedExperts(*Mixture(count=4).stacks).load_state_dict(layer.state_dict())
    with pytest.raises(ValueError, match="must hold one shape"):
        cpuops.PackedExperts(*mixture.stacks[::-1])


@pytest.mark.parametrize(
    ("rows", "count", "message"),
    [
        ([], 2, "at least one expert"),
        ([4], 2, "count is 2, but there are 1 "),
        ([4, 4], 1, "count is 1, but there are more"),
        ([32, 20], 2, r"expert 1 has shape \[20, 32\], but expert 0 has \[32, 32\]"),
    ],
)
def test_a_stack_of_unequal_or_miscounted_experts(rows, count, message):
    with pytest.raises(ValueError, match=message):
        packed.pack_stack((random_blocks("Q8_0", n, 32) for n in rows), count, "Q8_0")


@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast_leaves_the_routing_weights(backend):
    x, indices, weights = (mixture := Mixture()).route(9)
    with torch.autocast("cpu"):
        found = mixture(x, indices, weights)
    assert_same_bits(found, mixture(x.bfloat16(), indices, weights))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0)])
def test_gradients_when_nothing_is_routed(backend, tokens, top_k):
    x, indices, weights = (mixture := Mixture()).route(tokens, top_k)
    inputs = x.requires_grad_(), weights.requires_grad_()
    gradients = torch.autograd.grad(mixture(x, indices, weights).sum(), inputs)
    assert_same_bits(gradients, tuple(map(torch.zeros_like, inputs)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_spoiled_expert_reaches_only_the_gradients_of_its_tokens(backend):
    mixture = Mixture(("Q8_0",) * 3)
    blocks = packed.unpack(mixture.stacks[0])
    blocks[4, 0, :2] = torch.tensor([torch.inf]).half().view(torch.uint8)
    mixture.stacks[0] = packed.pack(blocks, "Q8_0")
    x, _, weights = mixture.route(3, 1)
    out = mixture(x.requires_grad_(), torch.tensor([[0], [4], [1]]), weights)
    (gradient,) = torch.autograd.grad(out.sum(), x)
    assert gradient.isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.slow
def test_a_stack_of_more_than_2_to_the_31_bytes():
    """Only its ends are written, so it takes little memory."""
    mixture, count = Mixture(("Q8_0",) * 3, count=2, sizes=(1024, 1024, 1024)), 2000
    x, indices, weights = mixture.route(5)
    expected = mixture(x, indices, weights)
    for i, stack in enumerate(mixture.stacks):
        data = torch.empty(count, stack.data.shape[1], dtype=torch.uint8)
        data[0], data[-1] = stack.data
        assert data[-1].storage_offset() > 2**31
        mixture.stacks[i] = stack._replace(data=data)
    assert_same_bits(mixture(x, indices * (count - 1), weights), expected)


def test_96_threads_all_get_work_at_one_token():
    shapes = [(512, 2048), (512, 2048), (2048, 512)]
    stacks = [packed.pack(random_blocks("Q4_K", *s).expand(8, -1, -1), "Q4_K") for s in shapes]
    routing = torch.arange(8)[None], torch.ones(1, 8)
    with threads(96):
        hidden, down, _ = jobs_of(
            lambda: cpuops.packed_experts(torch.ones(1, 2048), *stacks, *routing)
        )
    assert hidden[0] >= hidden[1] == down[1] == 96 <= down[0]


def shares(counts, times, available):
    """The time of each thread's own range, and of each piece that is left to claim."""
    used, *bounds = torch.ops.cpuops._weighed_partition(counts, times, available)
    each = torch.tensor(times).double().repeat_interleave(torch.tensor(counts))
    assert bounds == sorted(bounds)
    assert (bounds[0], bounds[-1]) == (0, len(each))
    pieces = [each[begin:end].sum().item() for begin, end in neighbours(bounds)]
    return pieces[:used], pieces[used:]


def test_the_partition_gives_96_threads_work_at_one_token():
    own, _ = shares([16] * 8, [1500.0] * 8, 96)
    assert len(own) == 96
    assert min(own) > 0


@pytest.mark.parametrize("available", [2, 16, 96])
@pytest.mark.parametrize("place", [0, 100, 255])
@pytest.mark.parametrize("light", [10.0, 3000.0], ids=["split outright", "claimed"])
def test_one_crowded_expert_does_not_hold_up_the_rest(available, place, light):
    """Its 96 items take 40 times as long as the others', two thirds of the whole."""
    counts, times = [8] * 256, [light] * 256
    counts[place], times[place] = 96, 40 * light
    finish, claims = shares(counts, times, available)
    for piece in claims:
        finish[finish.index(min(finish))] += piece
    assert len(finish) == available
    assert max(finish) <= 1.02 * sum(finish) / available + 1.1 * times[place]
