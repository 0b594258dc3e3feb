import gc
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import torch_cpuops as cpuops
from tests.graph.programs import Builder, columns, dense
from tests.graph.step_oracle import evaluate
from tests.support import assert_near, assert_same_bits, relaid, threads
from torch_cpuops.graph import describe, program_op, run_program
from torch_cpuops.graph import steps as s
from torch_cpuops.graph.constants import Constant
from torch_cpuops.graph.description import bound, parse

F32 = torch.float32
MASK = torch.tensor(
    [[1] * 19, [1] * 7 + [0] * 12, [0] * 5 + [1] * 14, [0, 1, 1] * 6 + [0], [0] * 19], dtype=bool
)


class Block:
    """A step of every kind. Its inputs are the values, a modulation and a rotary table."""

    def __init__(self, activations="float", is_causal=False, is_masked=True, dtype=F32):
        def vector(size):
            return torch.randn(size).to(dtype)

        b = Builder(activations)
        x, modulation, table = b.input(64), b.input(128), b.input(16)
        y = b(s.Norm(x, 64, 1e-5, True, vector(64), False, vector(64)))
        y = b(s.Multiply(y, b(s.Add(columns(modulation, 0, 64), torch.ones(1)))))
        q, k, v = (b.project(y, b.matrix(n, 64, "R8"), vector(n)) for n in (64, 32, 48))
        cos, sin = columns(table, 0, 8), columns(table, 8, 8)
        q = b(s.Rotate(b.norm(q, 16), 16, 4, cos, sin, False))
        k = b(s.Rotate(b.norm(k, 16), 16, 4, cos, sin, True))
        y = b.linear(b(s.SelfAttend(q, k, v, 4, 2, 0.1, is_causal, is_masked), 96), 64, rank=8)
        x = b(s.Add(x, b(s.Multiply(b.norm(y), columns(modulation, 64, 64)))))
        y = b(s.Activate(b.linear(x, 128, format="R8"), None, "gelu_none"))
        x = b(s.Add(x, b.norm(b.linear(y, 64, format="R8"))))
        y = b.project(b(s.Clamp(x, -torch.inf, 1.5)), dense(20, 64, dtype))
        self.describe(b.steps, b.join(x, y, factor=0.5))

    def describe(self, steps, result):
        self.steps, self.result, self.weights = steps, result, []
        self.text = describe([*map(self.lifted, steps)], result)

    def lifted(self, value):
        if isinstance(value, torch.Tensor):
            self.weights.append(value)
            return Constant(len(self.weights) - 1)
        if isinstance(value, s.Step | s.Matrix):
            return replace(value, **{name: self.lifted(x) for name, x in vars(value).items()})
        return value

    def arguments(self, inputs, mask=None, dtype=F32, skip_padding=False):
        return self.text, self.weights, inputs, mask, *inputs[0].shape[:2], dtype, skip_padding

    def __call__(self, *arguments, **options):
        return run_program(*self.arguments(*arguments, **options))

    def expected(self, inputs, mask=None, skip_padding=False):
        shape = inputs[0].shape[:2]
        out = torch.zeros(*shape, self.result.width, dtype=torch.float64)
        mask = torch.ones(shape, dtype=bool) if mask is None else mask.expand(shape)
        for index, shown in enumerate(mask):
            rows = shown if skip_padding else torch.ones_like(shown)
            own = [x.expand(*shape, -1)[index, rows] for x in inputs]
            if rows.any():
                out[index, rows] = evaluate(self.steps, self.result, None, own, shown[rows])
        return out


def draw(batch=5, tokens=19, dtype=F32):
    shapes = (batch, tokens, 64), (batch, 1, 128), (1, tokens, 16)
    return [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.fixture
def bindings(monkeypatch):
    """Grows whenever a program is bound."""
    seen, program = [], program_op.Program
    monkeypatch.setattr(program_op, "Program", lambda plan: seen.append(1) or program(plan))
    return seen


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize(("is_causal", "is_masked"), [(False, True), (True, True), (False, False)])
def test_kernel_and_composite_match_the_oracle(is_causal, is_masked, skip_padding):
    block, inputs = Block("float", is_causal, is_masked), draw()
    for mask in (MASK, relaid(MASK), MASK[3:4], MASK[4:], None):
        expected, before = block.expected(inputs, mask, skip_padding), program_calls()
        assert_near(block(inputs, mask, F32, skip_padding), expected, 1e-4)
        with cpuops.disabled():
            assert_near(block(inputs, mask, F32, skip_padding), expected, 1e-4)
        assert program_calls() == before + 1


def program_calls():
    return torch.ops.cpuops._program_totals()[0]


def test_any_dtype_and_strides(dtype):
    block, inputs = Block(dtype=dtype), draw(dtype=dtype)
    out = block(inputs, MASK)
    assert_near(out, block.expected(inputs, MASK), 1e-4)
    assert_same_bits(block([*map(relaid, inputs)], MASK, dtype), out.to(dtype))
    assert_same_bits(block([x.expand(5, 19, -1) for x in inputs], MASK), out)


def test_float64_takes_the_composite():
    block, inputs = Block(), draw(dtype=torch.float64)
    out = torch.ops.cpuops.program(*block.arguments(inputs, MASK, torch.float64))
    assert out.dtype == torch.float64
    assert_near(out, block.expected(inputs, MASK), 1e-5)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty(shape):
    assert Block()(draw(*shape), torch.ones(shape, dtype=bool), F32, True).shape == (*shape, 84)


@pytest.mark.parametrize("is_causal", [False, True])
def test_same_bits_whatever_the_threads_the_batch_and_the_padding(is_causal):
    block, (x, modulation, table) = Block("int8", is_causal), draw(6, 300)
    lengths = [300, 1, 12, 257, 13, 100]
    mask = torch.arange(300) < torch.tensor(lengths)[:, None]
    with threads(1):
        out = block([x, modulation, table], mask)
    for count in (2, 7, 64):
        with threads(count):
            assert_same_bits(block([x, modulation, table], mask), out)
    assert_same_bits(block([x, modulation, table], mask, F32, True), out.where(mask[..., None], 0))
    for i, n in enumerate(lengths):
        assert_same_bits(block([x[i, None, :n], modulation[i, None], table[:, :n]])[0], out[i, :n])


def test_nan_stays_in_its_query_and_skipped_rows_are_never_read():
    b, block = Builder(), Block()
    q, kv = b.input(8), b.input(8)
    block.describe(b.steps, b(s.SelfAttend(q, kv, kv, 1, 1, 1.0, False, True), 8))
    q, kv = torch.randn(2, 5, 19, 8)
    q[1, 2, 3] = torch.nan
    assert block([q, kv], MASK).isnan().all(2).nonzero().tolist() == [[1, 2]]
    kv[~MASK] = torch.nan
    assert block([q, kv], MASK, F32, True).isnan().any(2).nonzero().tolist() == [[1, 2]]


@pytest.mark.parametrize("skip_padding", [False, True])
def test_gradients(skip_padding):
    block, inputs = Block(is_causal=True), draw()
    leaves = [x.requires_grad_() for x in (*inputs, *block.weights) if x.is_floating_point()]
    out = torch.ops.cpuops.program(*block.arguments(inputs, MASK, F32, skip_padding))
    grad = torch.randn_like(out)
    expected = torch.autograd.grad(block.expected(inputs, MASK, skip_padding), leaves, grad)
    for found, wanted in zip(torch.autograd.grad(out, leaves, grad), expected, strict=True):
        assert_near(found, wanted, 1e-3)


def test_opcheck_and_vmap():
    block, inputs = Block(), draw()
    torch.library.opcheck(torch.ops.cpuops.program.default, block.arguments(inputs, MASK))

    def op(x):
        return torch.ops.cpuops.program(*block.arguments([x, *inputs[1:]]))

    assert_near(torch.vmap(op)(inputs[0][None])[0], block.expected(inputs), 1e-4)


# Keeping programs


def test_blocks_in_turn_are_bound_once(bindings):
    blocks, inputs = [Block() for _ in range(30)], draw(1, 2)
    first = [block(inputs) for block in blocks]
    count = len(bindings)
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits([*pool.map(lambda block: block(inputs), blocks)], first)
    assert len(bindings) == count <= 30


def test_changed_weights_take_effect():
    block, inputs = Block(), draw(1, 3)
    changes = (
        lambda x, new: x.copy_(new),
        lambda x, new: x.share_memory_().copy_(new),
        lambda x, new: setattr(x, "data", new.clone()),
        lambda x, new: setattr(x, "data", relaid(new, step=2)),
        lambda x, new: x.copy_(new),  # packed bytes with a stride are read through a copy
    )
    for change in changes:
        block(inputs)
        other = Block()
        for weight, new in zip(block.weights, other.weights, strict=True):
            change(weight, new)
        assert_near(block(inputs), other.expected(inputs), 1e-4)


def test_a_changed_header_or_a_freed_storage_is_noticed():
    block, inputs = Block(), draw(1, 3)
    block(inputs)
    data = next(x for x in block.weights if x.dtype == torch.uint8)
    data[:4] = 0
    with pytest.raises(ValueError, match="without its header"):
        block(inputs)
    data.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="bytes of storage"):
        block(inputs)


def test_no_weight_is_kept_alive():
    block = Block()
    block(draw(1, 3))
    storages = [StorageWeakRef(x.untyped_storage()) for x in block.weights]
    del block
    gc.collect()
    assert all(storage.expired() for storage in storages)


# The text

STORED = (
    "[1,[3,0,2],['Input',3],['Project',[0,0,3],[{'w':0,'form':'transposed'},null,2,'float',null,0],"
    "{'w':1,'form':'flat'}],['Clamp',[1,0,2],'-inf',9.0],['Join',[[2,0,2]],[2.0]]]"
)


def test_the_stored_form():
    assert describe(*parse(STORED)) == STORED
    weights = [torch.arange(6.0).view(3, 2), torch.ones(2, 1)]
    out = run_program(STORED, weights, [torch.ones(1, 1, 3)], None, 1, 2, F32)
    assert out.tolist() == [[[14, 18]] * 2]


def test_every_step_comes_back_from_its_text():
    block = Block()
    assert repr(bound(parse(block.text)[0], block.weights)) == repr(tuple(block.steps))
    assert '"' not in block.text and "\\" not in block.text  # which C++ would need escaped
    json.loads(block.text.replace("'", '"'), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (STORED, "", "text of a program"),
        (STORED, "7", "text of a program"),
        (STORED, "[" * 10**5, "text of a program"),
        ("[1,[3", "[2,[3", "version 1, got 2"),
        ("[3,0,2]", "[4,0,2]", "columns of a step"),
        ("'Clamp'", "'Store'", "step 2 must be one of"),
        (",9.0", "", "step 2 must be one of"),
        (",9.0", ",9.0,1", "step 2 must be one of"),
        ("9.0", "'nine'", "step 2 must be one of"),
        ("9.0", "9" * 400, "step 2 must be one of"),
        ("'flat'", "'depthwise'", "step 1 must be one of"),
        ("'w':1", "'w':-1", "step 1 must be one of"),
        ("'w':1", "'w':2", "weights must have over 2"),
        ("[1,0,2]", "[1,1,2]", "Clamp at step 2"),
        ("[1,0,2]", "[3,0,2]", "must read earlier buffers"),
    ],
    ids=lambda text: text[:12],
)
def test_malformed_text(old, new, message):
    weights = [torch.ones(3, 2), torch.ones(2)]
    with pytest.raises(ValueError, match=message):
        run_program(STORED.replace(old, new), weights, [torch.ones(1, 1, 3)], None, 1, 2, F32)


@pytest.mark.parametrize("function", [run_program, torch.ops.cpuops._program_composite])
def test_wrong_arguments(function):
    block, (x, *others) = Block(), draw()
    for kind, message, inputs, mask in [
        (ValueError, "inputs must have 3", [x], None),
        (ValueError, "an input must have", [x[:2], *others], None),
        (ValueError, "an input must have", [x[..., :1], *others], None),
        (ValueError, "an input must have", [x[0], *others], None),
        (TypeError, "an input must", [x.long(), *others], None),
        (ValueError, "mask must have", [x, *others], MASK[:, :1]),
        (TypeError, "mask must be bool", [x, *others], MASK.long()),
    ]:
        with pytest.raises(kind, match=message):
            function(block.text, block.weights, inputs, mask, 5, 19, F32, False)
