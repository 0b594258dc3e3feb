"""Runs on packed layers. Their activations stay floats here, so that rounding hides no fault."""

from random import Random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_cpuops as cpuops
from tests.graph.compiling import spellings
from tests.graph.compiling.harness import DOORS, Interpreted, assert_agree, through_compile

WIDTH, HEADS = 32, 2


def packed(inputs, outputs, bias=True):
    return cpuops.PackedLinear.from_linear(
        nn.Linear(inputs, outputs, bias), "Q8_0", activations="float"
    )


class Block(nn.Module):
    """A transformer's block in a random spelling."""

    def __init__(self, random, make=packed):
        super().__init__()
        self.is_fused, self.norms_first = random.random() < 0.5, random.random() < 0.5
        self.qkv = nn.ModuleList(
            [make(WIDTH, 3 * WIDTH)] if self.is_fused else [make(WIDTH, WIDTH) for _ in "qkv"]
        )
        self.out, self.up, self.down = make(WIDTH, WIDTH), make(WIDTH, 128), make(64, WIDTH, False)
        self.weight, self.bias = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        rms = spellings.rms_norm(random)
        self.norm = random.choice([spellings.layer_norm(random), lambda x, w, b: rms(x, w)])
        self.modulate, self.rotate = spellings.modulation(random), spellings.rotary(random)
        self.attend, self.halves = spellings.attention(random), spellings.halves(random)
        self.gated = spellings.gated(random)[1]

    def forward(self, x, mask, angles, condition):
        def mix(x):
            x = self.modulate(x, *condition[:, None].chunk(2, -1))
            qkv = self.qkv[0](x).chunk(3, -1) if self.is_fused else [each(x) for each in self.qkv]
            q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in qkv)
            mixed = self.attend(self.rotate(q, angles), self.rotate(k, angles), v, mask)
            return self.out(mixed.transpose(1, 2).flatten(2))

        for part in (mix, lambda x: self.down(self.gated(*self.halves(self.up(x))))):
            if self.norms_first:
                x = x + part(self.norm(x, self.weight, self.bias))
            else:
                x = self.norm(x + part(x), self.weight, self.bias)
        return x


def block_inputs(lengths=(5, 2, 4)):
    batch, tokens = len(lengths), max(lengths)
    mask = torch.arange(tokens) < torch.tensor(lengths)[:, None]
    angles, condition = torch.randn(tokens, WIDTH // HEADS // 2, 2), torch.randn(batch, 2 * WIDTH)
    return torch.randn(batch, tokens, WIDTH), mask, angles, 0.3 * condition


@pytest.mark.parametrize("seed", range(10))
def test_a_block_in_any_spelling_is_one_program(seed):
    lengths = [(5, 2, 4), (5,), (2, 0), (3, 3, 3), (2, 4)][seed // 2]
    block, inputs = Block(Random(seed)), block_inputs(lengths)
    result, ran = list(DOORS.values())[seed % 2](block, *inputs)
    assert ran == {"program": 1}
    assert_agree(result, block(*inputs).detach())


@pytest.mark.parametrize("lengths", [(1,), (1, 1)])
def test_one_token(lengths):
    block, inputs = Block(Random(len(lengths))), block_inputs(lengths)
    result, ran = through_compile(block, *inputs)
    assert ran["program"]
    assert_agree(result, block(*inputs).detach())


@pytest.mark.parametrize("seed", range(4))
def test_each_pattern_becomes_its_step(seed):
    compiled, inputs = Interpreted(Block(Random(100 + seed))), block_inputs()
    with torch.no_grad():
        compiled(*inputs)
    (program,) = [entry for entry in compiled.report.matched if entry.op == "cpuops.program"]
    for steps in ("2 Rotate", "2 Norm", "1 SelfAttend", "1 Activate"):
        assert steps in program.detail


@pytest.mark.parametrize(("seed", "make"), [(20, packed), (21, packed), (22, nn.Linear)])
def test_skip_padding_gives_zeros_and_reads_no_padding(seed, make):
    block, (x, mask, *others) = Block(Random(seed), make), block_inputs((5, 2, 4, 0))
    mask[0, 1] = False
    expected = block(x, mask, *others).detach().masked_fill(~mask[..., None], 0)
    x = x.masked_fill(~mask[..., None], torch.nan)
    result, ran = through_compile(block, x, mask, *others, skip_padding=True)
    assert ran == {"program": 1} and not result[~mask].any()
    assert_agree(result, expected)


def test_skip_padding_keeps_the_queries_of_cross_attention():
    layers = [packed(WIDTH, WIDTH) for _ in range(3)]

    def function(x, memory, mask):
        q, kv = layers[0](x)[:, None], layers[1](memory)[:, None]
        return layers[2](F.scaled_dot_product_attention(q, kv, kv, mask[:, None, None])[:, 0])

    x, mask, _, _ = block_inputs()
    inputs = x, torch.randn_like(x), mask
    assert_agree(through_compile(function, *inputs, skip_padding=True)[0], function(*inputs))


def test_dynamic_shapes_give_one_graph():
    block = Block(Random(30))
    compiled = Interpreted(block, dynamic=True)
    with torch.no_grad():
        for lengths in ((5, 2, 4), (9, 1), (3, 3, 3)):
            inputs = block_inputs(lengths)
            assert_agree(compiled(*inputs), block(*inputs))
            assert compiled.ran == {"program": 1}
    assert len(compiled.graphs) == 1


BETWEEN = {
    "a curve with no kernel": F.softplus,
    "a shift of tokens": lambda x: x + x.roll(1, 1),
    "a mean over tokens": lambda x: x - x.mean(1, keepdim=True),
    "a norm across tokens": lambda x: F.layer_norm(x.mT, [WIDTH]).mT,
    "a transpose": lambda x: x + x.mT,
    "a swap of batch and tokens": lambda x: x * x.transpose(0, 1),
    "a vector for each token": lambda x: x * torch.arange(32.0)[:, None],
    "a cut across rows": lambda x: x.view(-1, 128).flip(1).view(x.shape),
    "pooling": lambda x: x[:, 0].tanh(),
    "pairs of tokens": lambda x: x.view(-1, 16, 2, WIDTH).sum(2),
    "a softmax": lambda x: x.softmax(-1),
    "joined tokens": lambda x: torch.cat([x, x[:, :3]], 1),
}


@pytest.mark.parametrize("door", DOORS.values(), ids=list(DOORS))
def test_other_code_between_products_keeps_its_values(door):
    class Chains(nn.ModuleList):
        def forward(self, x):
            pairs = enumerate(BETWEEN.values())
            return [
                self[2](F.gelu(self[1](between(self[0](x + i).relu())))) for i, between in pairs
            ]

    chains, x = Chains([packed(WIDTH, WIDTH) for _ in range(3)]), torch.randn(32, 32, 32)
    results, ran = door(chains, x)
    assert ran["program"] >= len(BETWEEN) and not ran["gelu"]
    assert_agree(results, chains(x))


def test_products_that_share_an_input_are_one_call():
    layers = [packed(WIDTH, size) for size in (8, 16, 24)]

    def function(x):
        return [layers[0](x) * 2, layers[1](x), layers[2](x), layers[0](x + 1)]

    result, ran = through_compile(function, x := torch.randn(3, WIDTH))
    assert ran == {"packed_project": 1, "packed_linear": 1}
    assert_agree(result, function(x))


def test_a_value_that_is_also_returned_ends_a_program():
    first, second = Block(Random(40)), Block(Random(41))

    def function(x, *others):
        return (middle := first(x, *others)), second(middle, *others)

    inputs = block_inputs()
    result, ran = through_compile(function, *inputs)
    assert ran == {"program": 2}
    assert_agree(result, function(*inputs))


def test_tokens_may_come_before_the_batch():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 64).eval()
    cpuops.quantize(layer, "Q8_0", activations="float")
    x, hidden = torch.randn(5, 3, WIDTH), ~block_inputs()[1]
    result, ran = through_compile(lambda x, mask: layer(x, src_key_padding_mask=mask), x, hidden)
    assert ran == {"program": 1}
    assert_agree(result, layer(x, src_key_padding_mask=hidden))


def test_a_later_write_to_a_weight_takes_effect():
    block, inputs = Block(Random(50)), block_inputs()
    compiled = Interpreted(block)
    other = Block(Random(50)).state_dict()
    with torch.no_grad():
        for change in (lambda: None, block.out.bias.neg_, lambda: block.load_state_dict(other)):
            change()
            assert_agree(compiled(*inputs), block(*inputs))


def test_gradients_pass_through_packed_layers():
    block, (x, *others) = Block(Random(60)), block_inputs()
    wanted, direction = [x.requires_grad_(), block.out.bias], torch.randn_like(x)
    results = [function(x, *others) for function in (Interpreted(block), block)]
    assert_agree(*results)
    assert_agree(*(torch.autograd.grad(result, wanted, direction) for result in results), 1e-4)
