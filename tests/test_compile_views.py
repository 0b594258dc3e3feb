"""Under Inductor, an op that writes a view writes what it does in eager, as the sizes change."""

import random

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import torch_cpuops as cpuops
from tests import samples
from tests.support import OpsCalled, assert_same_bits, delta_inputs, delta_net_inputs
from torch_cpuops.delta_rule.net_step import delta_net_step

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
def test_random_views_at_changing_sizes(sample, seed):
    draw = random.Random(f"{sample.op} {seed}")
    op, args = raw_call(sample, 4)
    written = [i for i, argument in enumerate(op._schema.arguments) if argument.is_write]
    views = {i: random_view(draw, args[i].dim()) for i in written}
    skipped = draw.choice([0, 0, 16])  # a pool may itself start inside its storage

    copies = draw.random() < 0.2  # then the graph owns the pools that it writes
    mode = draw.choice([torch.no_grad, torch.inference_mode])

    def call(*args):
        args = [2 * x if copies and i in views else x for i, x in enumerate(args)]
        out = op(*(views[i][1](x) if i in views else x for i, x in enumerate(args)))
        return out, [args[i] for i in written if copies]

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


def test_a_slot_of_a_dynamic_pool_is_updated_without_a_copy():
    def step(pool, *inputs):
        return cpuops.gated_delta_rule_update(*inputs, pool[1])

    inputs, pool = delta_inputs(4, 1, (2, 2), (8, 8)), torch.randn(3, 4, 2, 8, 8)
    expected = pool.clone()
    out, (code,) = run_and_get_code(torch.compile(step, dynamic=True), pool, *inputs)
    assert_same_bits((out, pool), (step(expected, *inputs), expected))
    assert "cpp_fused" not in code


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
