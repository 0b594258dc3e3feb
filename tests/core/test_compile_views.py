"""Under Inductor, an op that writes a view writes what it does in eager, as the sizes change."""

import random

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import torch_cpuops as cpuops
from tests import samples
from tests.support import OpsCalled, assert_same_bits, delta_inputs, delta_net_inputs
from torch_cpuops.delta_rule import delta_net_step

pytestmark = pytest.mark.usefixtures("_fresh_compiler")


@pytest.fixture
def _fresh_compiler():
    torch.compiler.reset()
    # A cached graph would hide how it was lowered.
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def random_view(draw, rank):
    """What gives a pool's shape for a view's, and what takes that view of the pool."""
    axis, start, order = draw.randrange(rank), draw.randint(1, 2), draw.sample(range(rank), rank)
    back = [order.index(i) for i in range(rank)]

    def grown(size_of):
        return lambda shape: [size_of(n) if i == axis else n for i, n in enumerate(shape)]

    def along(index):
        return lambda pool: pool[(slice(None),) * axis + (index,)]

    return draw.choice(
        [
            (lambda shape: [3, *shape], lambda pool: pool[start]),
            (lambda shape: [2, 3, *shape], lambda pool: pool[1].unbind()[start]),
            (lambda shape: [*shape[:axis], 3, *shape[axis:]], along(start)),
            (grown(lambda n: n + start), along(slice(start, None))),
            (grown(lambda n: 2 * n), lambda pool: pool.chunk(2, axis)[1]),
            (grown(lambda n: 2 * n), along(slice(1, None, 2))),
            (lambda shape: [3, *(shape[i] for i in order)], lambda pool: pool[-1].permute(back)),
        ]
    )


def raw_call(sample, size):
    """The op and its arguments. `size` is the batch of a state, and the length of an `out`."""
    inputs = sample.inputs(size)
    if sample.op.endswith("_update"):
        inputs = [x[torch.arange(size) % 2] if x.dim() > 2 else x for x in inputs]
    with OpsCalled() as recorder:
        sample.function(*inputs)
    return recorder.calls[0]


@samples.each(samples.IN_PLACE)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_random_views_at_changing_sizes(sample, seed):
    draw = random.Random(f"{sample.op} {seed}")
    op, args = raw_call(sample, 4)
    written = [i for i, argument in enumerate(op._schema.arguments) if argument.is_write]
    views = {i: random_view(draw, args[i].dim()) for i in written}
    skipped = draw.choice([0, 0, 16])  # a pool may itself start inside its storage

    copy = draw.choice([None, None, None, torch.clone, torch.neg])  # a pool of the graph's own
    mode = draw.choice([torch.no_grad, torch.inference_mode])

    def call(*args):
        args = [copy(x) if copy and i in views else x for i, x in enumerate(args)]
        out = op(*(views[i][1](x) if i in views else x for i, x in enumerate(args)))
        return out, [args[i] for i in written if copy]

    def in_pool(x, i):
        shape = torch.Size(views[i][0](x.shape))
        storage = torch.rand(skipped + shape.numel(), generator=torch.Generator().manual_seed(i))
        return storage[skipped:].view(shape)

    compiled = torch.compile(call, fullgraph=True, dynamic=draw.choice([None, True]))
    for size in (4, 5, 7):
        _, args = raw_call(sample, size)
        results = []
        for function in (compiled, call):
            pooled = [in_pool(x, i) if i in views else x for i, x in enumerate(args)]
            with mode():
                results.append([function(*pooled), *(pooled[i] for i in written)])
        assert_same_bits(*results)


def test_the_slots_of_a_dynamic_pool_are_updated_without_a_copy():
    def step(pool, *inputs):
        return [cpuops.gated_delta_rule_update(*inputs, pool[layer]) for layer in (1, 2)]

    inputs, pool = delta_inputs(4, 1, (2, 2), (8, 8)), torch.randn(3, 4, 2, 8, 8)
    expected = pool.clone()
    out, (code,) = run_and_get_code(torch.compile(step, dynamic=True), pool, *inputs)
    assert_same_bits((out, pool), (step(expected, *inputs), expected))
    assert "cpp_fused" not in code
    assert "cpuops._copy" not in code


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_slice_of_a_pool_that_is_itself_a_slice(dynamic):
    def write(pool, x):
        cpuops.gelu(x, out=pool[1:3])

    x, storage = torch.randn(2, 8), torch.zeros(2, 9, 8)
    for function, whole in zip(
        (torch.compile(write, dynamic=dynamic), write), storage, strict=True
    ):
        function(whole[2:], x)
    assert_same_bits(*storage)


@pytest.mark.slow
def test_two_states_in_one_pool():
    def step(pool, x, qkv, z, *weights):
        conv_state = pool[:, :512].unflatten(1, (128, 4))
        state = pool[:, 512:].unflatten(1, (2, 16, 32))
        return delta_net_step(x, qkv, z, conv_state, state, *weights, 1e-6)

    compiled = torch.compile(step, fullgraph=True)
    for batch in (3, 4):
        x, qkv, z, _, _, *weights = delta_net_inputs(batch, heads=(2, 2))
        pools = torch.randn(batch, 1536).repeat(2, 1, 1)
        outs = [
            f(pool, x, qkv, z, *weights) for f, pool in zip((compiled, step), pools, strict=True)
        ]
        assert_same_bits(*outs)
        assert_same_bits(*pools)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("slot", [0, 1, ...])
@pytest.mark.slow
def test_a_clone_of_part_of_a_pool(dynamic, slot):
    def write(pool, x):
        own = pool[1:].clone()
        cpuops.gelu(x.expand_as(own[slot]), out=own[slot])
        return own

    pool, x = torch.randn(6, 4, 8)[1:], torch.randn(4, 8)
    before = pool.clone()
    assert_same_bits(torch.compile(write, dynamic=dynamic)(pool, x), write(pool, x))
    assert_same_bits(pool, before)


@pytest.mark.parametrize("how", ["inductor", "aot_eager", "export"])
@pytest.mark.parametrize("starts", [(0, 1), (1, 0)])
def test_a_pool_that_starts_elsewhere_than_in_the_trace(how, starts):
    class Write(torch.nn.Module):
        def forward(self, pool, x):
            return cpuops.gelu(x, out=pool[1]).sum()

    x, storages = torch.randn(4, 8), torch.zeros(2, 5, 4, 8)
    traced = torch.compile(Write(), backend=how) if how != "export" else None
    if traced is None:
        example = (torch.zeros(5, 4, 8).narrow(0, starts[0], 4), x)
        traced = torch.export.export(Write(), example).run_decompositions().module()
    for start in starts:
        for function, storage in zip((traced, Write()), storages.zero_(), strict=True):
            function(storage.narrow(0, start, 4), x)
        assert_same_bits(*storages)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_a_state_that_is_restored_from_a_pool(dynamic):
    def step(pool, state, *inputs):
        return cpuops.gated_delta_rule_update(*inputs, state.copy_(pool[1])), state

    inputs, pool = delta_inputs(4, 1, (2, 2), (8, 8)), torch.randn(3, 4, 2, 8, 8)
    functions = torch.compile(step, dynamic=dynamic), step
    assert_same_bits(*(f(pool, torch.zeros_like(pool[0]), *inputs) for f in functions))
