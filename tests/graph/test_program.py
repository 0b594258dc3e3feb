import gc
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.graph.programs import VOCABULARY, Builder, Conversation, columns, dense, program_of
from tests.graph.step_oracle import CURVES, evaluate
from tests.support import assert_near, assert_same_bits, jobs_of, relaid, threads
from torch_cpuops.graph import steps as s
from torch_cpuops.graph.program import KeyValues, States
from torch_cpuops.graph.schedule import AddProduct, GatedMlp, schedule

F32 = torch.float32


def draw(builder, rows):
    inputs = [torch.randn(rows, step.width) for step in builder.steps if isinstance(step, s.Input)]
    return torch.randint(VOCABULARY, (rows,)), inputs


def run_whole(program, tokens, inputs, dtype=F32, cache=F32):
    part = Conversation(program, dtype=cache).part(len(tokens))
    return program.run(tokens, inputs, [part], dtype)


def run_in_cuts(program, tokens, inputs, cuts, cache=F32):
    talk, results = Conversation(program, dtype=cache), []
    for first, last in pairwise([0, *cuts, len(tokens)]):
        talk.drop_hidden()
        own = [x[first:last] for x in inputs]
        results.append(program.run(tokens[first:last], own, [talk.part(last - first)], F32))
    return torch.cat(results)


def check(builder, result, rows=29, tolerance=1e-5):
    """Near the oracle, and one token alone has the bits that it has among others."""
    tokens, inputs = draw(builder, rows)
    program = program_of(builder.steps, result)
    out = run_whole(program, tokens, inputs)
    assert_near(out, evaluate(builder.steps, result, tokens, inputs), tolerance)
    assert_same_bits(run_in_cuts(program, tokens, inputs, [1, 3]), out)


def count_jobs(program, tokens, inputs):
    with threads(1):  # Any thread may lead a team, and the log is this one's.
        return len(jobs_of(lambda: run_whole(program, tokens, inputs)))


def kinds(builder, result):
    return [[type(step) for step in job.values()] for job in schedule(builder.steps, result)]


@pytest.fixture
def b():
    return Builder()


@pytest.fixture(scope="module")
def model():
    """With int8 activations, which turn a wrong last bit into a large difference."""
    torch.manual_seed(0)
    builder = Builder("int8")
    result = builder.model()
    return builder, program_of(builder.steps, result)


# Each step


def test_inputs_and_results_have_any_dtype_and_strides(b, dtype):
    b.input(3)  # which is dead, and still counts
    x = b.input(37)
    program = program_of(b.steps, columns(x, 2, 33))
    given = relaid(torch.randn(5, 37).to(dtype))
    out = run_whole(program, torch.zeros(5), [torch.ones(5, 3), given], dtype)
    assert_same_bits(out, given[:, 2:35])


def test_clamp(b):
    x = b.input(37)
    check(b, b.join(b(s.Clamp(x, -0.5, 0.25)), b(s.Clamp(columns(x, 3, 20), -torch.inf, 0.1))))


def test_a_product_stores_the_result_in_its_dtype(b, dtype):
    out = b.linear(b.input(64), 70)
    program, (tokens, inputs) = program_of(b.steps, out), draw(b, 5)
    assert_same_bits(
        run_whole(program, tokens, inputs, dtype), run_whole(program, tokens, inputs).to(dtype)
    )


def test_embed(b, dtype):
    signs = (torch.randint(2, (64,)) * 2 - 1).to(torch.int8)
    tables = [
        b.matrix(VOCABULARY, 64, format, given) for format, given in (("R8", None), ("Q4_0", signs))
    ]
    tables.append(s.Matrix(relaid(torch.randn(VOCABULARY, 64).to(dtype)), None, VOCABULARY))
    check(b, b.join(*(b(s.Embed(table), 64) for table in tables)))


@pytest.mark.parametrize("kind", [s.Add, s.Multiply])
def test_arithmetic(b, kind, dtype):
    x, y = columns(b.input(40), 3, 35), b.input(35)
    vector, scalar = relaid(torch.randn(1, 1, 35).to(dtype), step=2), torch.tensor(1.5, dtype=dtype)
    for other in (y, columns(y, 7, 1), vector, scalar):
        x = b(kind(x, other))
    x = b(kind(x, x))
    x = b(kind(x, columns(x, 0, 1)))  # which must not be written over as it is read
    check(b, b(s.Join((columns(x, 1, 30), y, x), (2.0, -0.5, 1.0)), 100))


@pytest.mark.parametrize("curve", [*CURVES, "situ", "tanh"])
def test_activate(b, curve):
    x = b.input(70)
    alone = b(s.Activate(columns(x, 1, 67), None, curve, 1.5))
    check(b, b.join(alone, b(s.Activate(columns(x, 0, 35), columns(x, 35, 35), curve, 1.5, 2.0))))


def test_norm(b, isa):
    x, results = b(s.Add(columns(b.input(62), 1, 60), torch.tensor(3.0))), []
    for size, subtracts_mean, weight, zero_centered, bias in [
        (60, False, None, False, None),
        (60, True, torch.randn(60), False, torch.randn(60).bfloat16()),
        (20, False, torch.randn(20).half(), True, None),
        (20, True, None, False, torch.randn(20)),
        (5, True, torch.randn(12, 5), True, torch.randn(5)),
        (20, False, torch.randn(20), False, torch.randn(120)[::2]),
    ]:
        results.append(b(s.Norm(x, size, 1e-3, subtracts_mean, weight, zero_centered, bias)))
    check(b, b.join(*results))


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize(("first", "width"), [(0, 24), (0, 10), (7, 14)])
def test_rotate(b, is_interleaved, first, width):
    x, angles = b.input(72), b.input(2 * width)
    cos, sin = columns(angles, 0, width), columns(angles, width, width)
    once = b(s.Rotate(x, 24, first, cos, sin, is_interleaved))
    check(b, b.join(x, b(s.Rotate(once, 24, first, cos, sin, is_interleaved))))


@pytest.mark.parametrize("inputs", [16, 75, 131])
def test_dense_products(b, isa, inputs):
    x, results = columns(b.input(inputs + 1), 1, inputs), []
    for outputs, dtype in ((16, F32), (1, torch.float16), (275, torch.bfloat16)):
        matrix = dense(outputs, inputs, dtype)
        results.append(b.project(x, matrix, torch.randn(outputs).to(dtype)))
        results.append(b.project(x, replace(matrix, data=matrix.data.T.contiguous().T)))
    check(b, b.join(*results), rows=53)


def test_the_products_of_one_input_share_a_job(b):
    x, signs = b.input(128), (torch.randint(2, (128,)) * 2 - 1).to(torch.int8)
    first = b.norm(b.project(x, b.matrix(70, 128), torch.randn(70)))
    out = b.join(first, b.linear(x, 64, format="Q4_0"), b.project(x, dense(5, 128)))
    program, arguments = program_of(b.steps, out), draw(b, 1)
    # Padding, the input, the products and the rest.
    assert count_jobs(program, *arguments) == 4
    others = [
        b.linear(x, 33, format="R8"),
        b.linear(x, 9, format="R8"),
        b.linear(x, 40, signs=signs),
    ]
    check(b, b.join(out, *others), rows=600)


@pytest.mark.parametrize("format", ["Q4_0", "R8"])
@pytest.mark.parametrize("form", ["apart", "halves", "swapped", "ungated"])
def test_an_mlp_is_fused(b, format, form):
    x = b.input(64)
    both = b.project(x, b.matrix(256, 64, format), torch.randn(256))
    gate, up = columns(both, 0, 128), columns(both, 128, 128)
    gate, up = {
        "apart": (gate, b.linear(x, 128, format=format)),
        "halves": (gate, up),
        "swapped": (up, gate),
        "ungated": (both, None),
    }[form]
    hidden = b(s.Activate(gate, up, "gelu_tanh"))
    out = b.project(hidden, b.matrix(40, hidden.width, format), torch.randn(40))
    assert kinds(b, out) == [[s.Input], [GatedMlp]]
    check(b, out)


@pytest.mark.parametrize("miss", ["offset", "input", "signs", "dense", "part", "read again"])
def test_what_is_nearly_an_mlp_is_not_fused(b, miss):
    x, signs = b.input(64), torch.tensor([1, -1] * 32, dtype=torch.int8)
    gate = columns(b.linear(x, 96), 32 * (miss == "offset"), 64)
    up = b.linear(b.norm(x) if miss == "input" else x, 64, signs=signs if miss == "signs" else None)
    hidden = columns(b(s.Activate(gate, up, "silu")), 0, 32 if miss == "part" else 64)
    out = b.project(hidden, (dense if miss == "dense" else b.matrix)(64, hidden.width))
    out = b.join(out, up) if miss == "read again" else out
    assert [GatedMlp] not in kinds(b, out)
    check(b, out)


@pytest.mark.parametrize("factor", [None, 0.25])
def test_adapters_share_two_jobs(b, isa, factor):
    x = b.input(160)
    out = b.join(*(b.adapt(b.linear(x, width), x, 16, factor) for width in (70, 300)))
    assert [job for job in kinds(b, out) if len(job) > 1] == [[s.Project] * 4, [AddProduct] * 2]
    check(b, out, rows=200)


def test_adapters_whose_parts_are_read_again(b):
    x = b.input(32)
    term = b.project(b.project(x, dense(4, 32)), dense(32, 4))
    scaled = b.join(b.project(b.project(x, dense(4, 32)), dense(32, 4)), factor=3.0)
    twice = b.adapt(b.adapt(x, x, 8), x, 8)
    check(
        b, b.join(b(s.Add(x, b.join(term, factor=2.0))), term, b(s.Add(scaled, scaled)), twice, x)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"curve": "softmax", "renormalizes": False},
        {"curve": "softmax", "renormalizes": True, "expert_scales": torch.arange(12.0)},
        {"curve": "sigmoid", "renormalizes": False, "bias": torch.linspace(0.3, -0.3, 12)},
        {"curve": "sigmoid", "renormalizes": True, "scale": 2.5, "groups": 4, "kept_groups": 2},
        {
            "curve": "sigmoid",
            "renormalizes": True,
            "bias": torch.linspace(-1.2, -0.9, 12),
            "groups": 2,
        },
    ],
)
def test_experts(b, options):
    x, scores = b.input(64), b.input(12)
    check(b, b.experts(x, b(s.Route(scores, 3, **options)), 12))


def test_experts_with_clamps_read_their_biases_in_place(b):
    x, route = b.input(64), b(s.Route(b.input(4), 2, "softmax", True))
    widths = {"gate_bias": 32, "up_bias": 32, "down_bias": 64}
    biases = {name: torch.zeros(4, width) for name, width in widths.items()}
    clamps = {"alpha": 1.702, "gate_limit": 0.5, "up_limit": 0.7, "up_offset": 1.0}
    out = b.experts(x, route, 4, **biases, **clamps)
    program, drawn = program_of(b.steps, out), draw(b, 5)
    for bias in biases.values():
        bias.normal_()
    assert_near(run_whole(program, *drawn), evaluate(b.steps, out, *drawn))
    check(b, out)


def test_experts_with_biases_and_no_gate(b):
    x, route = b.input(64), b(s.Route(b.input(4), 2, "softmax", True))
    biases = {"up_bias": torch.randn(4, 32), "down_bias": torch.randn(4, 64).bfloat16()}
    check(b, b.experts(x, route, 4, gate_data=None, activation="relu2", **biases))


@pytest.mark.parametrize("curve", ["softmax", "sigmoid"])
def test_a_nan_score_spoils_its_own_token(b, curve):
    out = b.experts(b.input(64), b(s.Route(b.input(4), 1, curve, True, groups=2)), 4)
    tokens, inputs = draw(b, 3)
    inputs[1][1, 3] = torch.nan
    result = run_whole(program_of(b.steps, out), tokens, inputs)
    assert result[1].isnan().all()
    assert result[::2].isfinite().all()


def test_delta_net(b):
    check(b, b.delta_net(b.input(64), 0), rows=40)


def attention(b, heads=4, sizes=(32, 16), **options):
    q, k, v = b.input(heads * sizes[0]), b.input(2 * sizes[0]), b.input(2 * sizes[1])
    b(s.Store(k, v, 2, 7))
    return b(s.Attend(q, heads, 7, 0.3, **options), heads * sizes[1])


@pytest.mark.parametrize(
    ("window", "softcap", "has_sinks", "sizes"),
    [
        (None, 2.0, True, (32, 16)),
        (1, None, True, (5, 3)),
        (37, 2.0, False, (19, 40)),
        (300, None, False, (32, 16)),
    ],
)
def test_attention_past_several_spans(b, isa, window, softcap, has_sinks, sizes):
    sinks = torch.tensor([3.0, -1.0, -torch.inf, 200.0]).bfloat16() if has_sinks else None
    out = attention(b, sizes=sizes, window=window, softcap=softcap, sinks=sinks)
    program, (tokens, inputs) = program_of(b.steps, out), draw(b, 790)
    whole = run_whole(program, tokens, inputs)
    assert_near(whole, evaluate(b.steps, out, tokens, inputs))
    cuts = [255, 256, 257, 291, 292, 293, 550, *range(554, 558), 570, *range(766, 790)]
    for count in (1, 3):
        with threads(count):
            assert_same_bits(run_in_cuts(program, tokens, inputs, cuts), whole)


@pytest.mark.parametrize("window", [None, 40])
def test_attention_without_a_causal_mask(b, isa, window):
    out = attention(b, window=window, is_causal=False)
    program, (tokens, inputs) = program_of(b.steps, out), draw(b, 310)
    result = program.run(None, inputs, [Conversation(program, starts=[10]).part(310)], F32)
    assert_near(result[10:], evaluate(b.steps, out, tokens, [x[10:] for x in inputs]))


def test_layers_that_share_keys_and_values(b):
    first = attention(b, sizes=(16, 16), window=3)
    second = b(s.Attend(b.norm(first), 4, 7, 0.5, window=9), 64)
    assert program_of(b.steps, second).caches == [KeyValues(7, 2, (16, 16), 9)]
    check(b, second)


# Whole models


def test_a_model(b):
    result = b.model()
    assert program_of(b.steps, result).caches == [
        KeyValues(0, 2, (32, 16), 20),
        States(1, (128, 4), (4, 16, 16)),
        KeyValues(2, 2, (32, 16), None),
    ]
    check(b, result, rows=45, tolerance=1e-4)


def test_bits_depend_on_neither_threads_nor_cuts(model, dtype):
    builder, program = model
    tokens, inputs = draw(builder, 300)
    with threads(1):
        whole = run_whole(program, tokens, inputs, cache=dtype)
    assert whole.isfinite().all()
    for count in (2, 5):
        with threads(count):
            assert_same_bits(
                run_in_cuts(program, tokens, inputs, [1, 2, 7, 270, 271], dtype), whole
            )


def test_ragged_parts_give_each_sequence_its_own_bits(model, dtype):
    builder, program = model
    # Each part's starts, and the tokens and kept tokens of its two calls.
    plans = [([0], (30, 0), (1, 1)), ([9, 0, 14, 3], (12, 5), (4, 3)), ([2, 0], (3, 3), (40, 1))]
    talks = [Conversation(program, len(starts), starts, dtype) for starts, *_ in plans]
    sequences = []
    for starts, *calls in plans:
        length = sum(count for count, _ in calls)
        for start in starts:
            tokens, inputs = draw(builder, length)
            alone = run_whole(program, tokens[start:], [x[start:] for x in inputs], cache=dtype)
            inputs[0][:start] = torch.nan
            sequences.append((tokens, *inputs, torch.cat([torch.zeros(start, VOCABULARY), alone])))

    for call in (1, 2):
        for talk in talks:
            talk.drop_hidden()
        parts = [talk.part(*plan[call]) for talk, plan in zip(talks, plans, strict=True)]
        owners = [part for part in parts for _ in range(part.batch)]
        rows = [
            [x[p.past : p.past + p.tokens] for x in own]
            for p, own in zip(owners, sequences, strict=True)
        ]
        tokens, cos, sin, _ = map(torch.cat, zip(*rows, strict=True))
        expected = [own[-1][p.tokens - p.kept :] for p, own in zip(owners, rows, strict=True)]
        assert_same_bits(program.run(tokens, [cos, sin], parts, F32), torch.cat(expected))

    padded = talks[1]
    assert [talk.counts[0].item() for talk in talks] == [31, 16, 43]
    for room in (*padded.caches[:2], *padded.caches[4:]):
        assert not room[2, :, :14].any()
        assert room[:, :, :16].isfinite().all()
        assert room[:, :, 16:].isnan().all()


def test_records_hold_the_states_before_the_last_tokens(model, dtype):
    builder, program = model
    tokens, inputs = draw(builder, 12)
    talk, single = (Conversation(program, 2, [0, 4], dtype) for _ in range(2))
    records = (
        torch.full((2, 6, 128), torch.nan, dtype=dtype),
        torch.full((3, 2, 4, 16, 16), torch.nan),
    )
    out = program.run(tokens, inputs, [talk.part(6, 1, records)], F32)
    for token in range(6):
        if token >= 3:
            assert_same_bits(records[1][token - 3], single.caches[3])
        last = program.run(tokens[token::6], [x[token::6] for x in inputs], [single.part(1)], F32)
        assert_same_bits(records[0][:, token], single.caches[2][..., -1])
    assert_same_bits(out, last)


def test_a_layer_waits_at_most_five_times(b):
    x, cos, sin = b.input(128), b.input(32), b.input(32)
    for layer in range(3):
        x = b(s.Add(x, b.attention(b.norm(x), cos, sin, layer)))
        x = b(s.Add(x, b.mlp(b.norm(x))))
    program, arguments = program_of(b.steps, x), draw(b, 1)
    before = torch.ops.cpuops._program_totals()
    jobs = count_jobs(program, *arguments)
    calls, mixers, *_ = torch.tensor(torch.ops.cpuops._program_totals()) - torch.tensor(before)
    assert (calls, mixers) == (1, 3)
    # Three passes over one row, which no thread waits for, and five jobs.
    assert jobs == 2 + 3 * (3 + 5)


def test_an_input_comes_just_before_its_first_reader(b):
    x, *scales, last = (b.input(32) for _ in range(5))
    for scale in scales:
        x = b.linear(b(s.Multiply(x, b(s.Add(scale, torch.ones(1))))), 32)
    x = b(s.Add(x, b.project(b.join(last, x), dense(32, 64))))
    layer = [[s.Input], [s.Add], [s.Multiply], [s.Project]]
    assert kinds(b, x) == [[s.Input], *layer * 3, [s.Input], [s.Join], [s.Project], [s.Add]]
    check(b, x, tolerance=1e-4)


def test_a_late_input_gives_the_kept_rows(b):
    x, cos, sin, late = b.input(128), b.input(32), b.input(32), b.input(128)
    result = b(s.Add(b.attention(x, cos, sin, 0), late))
    program = program_of(b.steps, result)
    tokens, inputs = draw(b, 18)
    whole, kept = (
        program.run(tokens, inputs, [Conversation(program, 3, [0, 5, 2]).part(6, count)], F32)
        for count in (6, 2)
    )
    assert_same_bits(kept, whole.view(3, 6, -1)[:, 4:].flatten(0, 1))


def test_threads_take_batches_of_many_rows_through_a_band():
    b = Builder("int8")
    x = b.input(128)
    for _ in range(3):
        gate, up = (b.linear(b.norm(x) if i else x, 192, format="R8") for i in (0, 1))
        x = b(s.Add(x, b.linear(b(s.Activate(gate, up, "silu")), 128, format="R8")))
        y = b(s.Activate(b.linear(b.norm(x), 100, format="R8"), None, "gelu_none"))
        x = b.norm(b(s.Add(b.linear(y, 128, format="R8"), x)))
    program, (tokens, inputs) = program_of(b.steps, x), draw(b, 500)
    expected = run_in_cuts(program, tokens, inputs, [1, *range(20, 500, 80)])
    for count in (2, 5):
        with threads(count):
            waits = torch.ops.cpuops._program_totals()[2]
            assert_same_bits(run_whole(program, tokens, inputs), expected)
            assert torch.ops.cpuops._program_totals()[2] == waits + 1


def test_parameters_are_read_in_place_and_kept_alive(b):
    weight, matrix = torch.ones(1 << 16), dense(3, 1 << 16)
    out = b.project(b(s.Multiply(b.input(1 << 16), weight)), matrix)
    program, arguments = program_of(b.steps, out), draw(b, 2)
    first = run_whole(program, *arguments)
    weight *= 2
    matrix.data.mul_(2)
    weight.share_memory_()
    matrix.data.untyped_storage().resize_(0)
    b.steps.clear()
    del weight, matrix
    gc.collect(0)
    assert_same_bits(run_whole(program, *arguments), 4 * first)


@pytest.mark.parametrize("mixer", [attention, lambda b: b.delta_net(b.input(64), 0)])
def test_a_float16_cache_refuses_what_it_cannot_hold(b, mixer):
    out = mixer(b)
    program, (_, inputs) = program_of(b.steps, out), draw(b, 4)
    inputs[-1][1] = 1e7

    def run(start):
        talk = Conversation(program, 1, [start], torch.float16)
        return program.run(None, inputs, [talk.part(4)], F32)

    assert run(2).isfinite().all()
    with pytest.raises(RuntimeError, match="at most 65,504"):
        run(1)


def test_the_profiler_sees_a_run(model):
    builder, program = model
    with torch.profiler.profile() as profile:
        run_whole(program, *draw(builder, 1))
    assert "cpuops::program" in [event.name for event in profile.events()]


# Misuse

X, HALF, ONES = s.Span(0, 0, 64), s.Span(0, 0, 32), torch.ones(64)
STORE, ROUTE = s.Store(HALF, HALF, 2, 0), s.Route(s.Span(0, 0, 4), 2, "softmax", True)


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        ([s.Add(X, s.Span(1, 0, 64))], ValueError, "step 1 must read earlier buffers"),
        ([s.Add(s.Span(0, 1, 64), X)], ValueError, "Add at step 1: x must be some of the 64"),
        ([s.Add(X, HALF)], ValueError, "other must have 64 columns, got 32"),
        ([s.Multiply(X, ONES[:3])], ValueError, "other must have 64 or 1 elements"),
        ([s.Multiply(X, ONES.double())], TypeError, "other must be float32"),
        ([s.Multiply(X, ONES.to("meta"))], ValueError, "other must be on cpu"),
        ([s.Multiply(X, ONES.view(8, 8).T)], ValueError, "must be contiguous or a vector"),
        ([s.Multiply(X, 2.0)], TypeError, "Multiply at step 1"),
        ([s.Join((X,), ())], ValueError, "factors must have the length of parts"),
        ([s.Clamp(X, 1.0, 0.0)], ValueError, "low must be at most high"),
        ([s.Activate(X, None, "mish")], ValueError, "must be one of 'silu'"),
        ([s.Activate(X, HALF, "silu")], ValueError, "up must have 64 columns"),
        ([s.Norm(X, 0, 1e-6, False, None, False, None)], ValueError, "size must divide the 64"),
        ([s.Norm(X, 16, 1e-6, False, ONES[:32], False, None)], ValueError, "16 or 64 elements"),
        ([s.Project(X, dense(4, 32))], ValueError, "x must have 32 columns"),
        ([s.Project(X, dense(4, 64), ONES)], ValueError, "bias must have 4 elements"),
        (
            [s.Project(X, s.Matrix(ONES.byte(), "Q8_0", 4))],
            ValueError,
            "must come from packed.pack",
        ),
        ([s.Rotate(X, 32, 1, HALF, HALF, False)], ValueError, "a head's 32 columns, got 32 from 1"),
        ([s.Attend(X, 4, 0, 1.0)], ValueError, "layer 0 must have a Store"),
        ([STORE, STORE, s.Add(X, X)], ValueError, "layer 0 must have one Store"),
        ([STORE, s.Add(s.Span(1, 0, 1), ONES[0])], ValueError, "no Store or Route"),
        ([STORE, s.Attend(X, 2, 0, 1.0)], ValueError, "must have the keys' 16 columns"),
        ([STORE, s.Attend(X, 4, 0, 1.0, window=0)], ValueError, "window must be at least 1"),
        ([STORE, s.Attend(X, 4, 0, 1.0, softcap=0.0)], ValueError, "softcap must be between"),
        ([STORE, s.Attend(X, 4, 0, 1.0, sinks=ONES)], ValueError, "sinks must have 4 elements"),
        ([ROUTE], ValueError, "no Store or Route"),
        ([replace(ROUTE, top_k=3, groups=2)], ValueError, "top_k must be from 1 to 2"),
        ([ROUTE, s.Experts(X, 1, ())], TypeError, "arguments must name gate_data"),
        ([s.Step()], TypeError, "Step at step 1"),
    ],
)
def test_a_wrong_step_is_named(steps, error, message):
    with pytest.raises(error, match=message):
        program_of([s.Input(64), *steps], s.Span(len(steps), 0, 1))


def test_experts_must_fit_their_route(b):
    x = b.input(64)
    out = b.experts(x, b(ROUTE), 3)
    with pytest.raises(ValueError, match="among the 3 experts, got 4"):
        program_of(b.steps, out)
    out = b.experts(x, x, 3)
    with pytest.raises(ValueError, match="route must be an earlier Route"):
        program_of(b.steps, out)


def with_cache(index, change):
    return lambda p: {"caches": [change(x) if i == index else x for i, x in enumerate(p.caches)]}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda p: {"tokens": 0}, ValueError, "a part must have 1 to"),
        (lambda p: {"kept": 4}, ValueError, "kept must be from 0 to 3"),
        (lambda p: {"past": -1}, ValueError, "past must be from 0"),
        (lambda p: {"past": 998}, ValueError, "room for 1001 positions"),
        (lambda p: {"starts": torch.tensor([-1])}, IndexError, "starts must be from 0"),
        (lambda p: {"caches": p.caches[1:]}, ValueError, "must have 6 caches and 3 firsts"),
        (lambda p: {"past": 30, "firsts": [12, 0, 0]}, ValueError, "layer 0 .* from 0 to 11"),
        (lambda p: {"past": 30, "firsts": [0, 0, 1]}, ValueError, "layer 2 .* from 0 to 0"),
        (lambda p: {"counts": [torch.tensor(0.0)]}, TypeError, "a count must be int64"),
        (lambda p: {"records": p.caches[:1]}, ValueError, "two tensors for each delta net"),
        (lambda p: {"records": p.caches[2:4]}, ValueError, "the recorded inputs must have shape"),
        (with_cache(1, lambda x: x[..., 1:]), ValueError, "the cache must have shape"),
        (with_cache(4, lambda x: x[:, :1].expand_as(x)), ValueError, "must not share memory"),
        (with_cache(3, torch.Tensor.half), TypeError, "state must be float32"),
    ],
)
def test_a_wrong_part_raises_before_anything_is_written(model, change, error, message):
    builder, program = model
    good, bad = Conversation(program).part(3), Conversation(program).part(3)
    with pytest.raises(error, match=message):
        program.run(*draw(builder, 6), [good, bad._replace(**change(bad))], F32)
    assert good.caches[0].isnan().all()
    assert good.counts[0] == 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tokens": None}, TypeError, "tokens must be a tensor"),
        ({"tokens": torch.tensor([0, VOCABULARY])}, IndexError, "tokens must be from 0 to 49"),
        ({"tokens": torch.tensor([-1, 0])}, IndexError, "tokens must be from 0 to 49"),
        ({"tokens": torch.tensor([0])}, ValueError, "tokens must have shape"),
        ({"inputs": []}, ValueError, "inputs must have 2 tensors"),
        ({"inputs": [torch.ones(2, 31)] * 2}, ValueError, "an input must have shape"),
        ({"dtype": torch.float64}, TypeError, "dtype must be float32"),
    ],
)
def test_wrong_arguments_raise_before_anything_is_written(model, change, error, message):
    builder, program = model
    part = Conversation(program).part(2)
    arguments = dict(zip(("tokens", "inputs"), draw(builder, 2), strict=True))
    with pytest.raises(error, match=message):
        program.run(**{**arguments, "parts": [part], "dtype": F32, **change})
    assert part.caches[0].isnan().all()
