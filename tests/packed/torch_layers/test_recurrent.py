"""Packed `nn.LSTM`, `nn.GRU` and their cells."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import torch_cpuops as cpuops
from tests.packed.torch_layers.pairs import (
    assert_agrees,
    assert_all_near,
    assert_same_gradients,
    floats_in,
    pair,
)
from tests.pairwise import pairwise
from tests.support import ISAS, assert_same_bits, jobs_of, threads

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

KINDS = {"lstm": nn.LSTM, "gru": nn.GRU, "projected": partial(nn.LSTM, proj_size=32)}
CELLS = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}
LENGTHS = [2, 5, 1, 5, 3]


def each(kinds):
    return pytest.mark.parametrize("kind", kinds.values(), ids=kinds)


def states_for(layer, *batch):
    if isinstance(layer, nn.RNNBase):
        batch = layer.num_layers * (1 + layer.bidirectional), *batch
    hidden = torch.randn(*batch, getattr(layer, "proj_size", 0) or layer.hidden_size)
    has_cell = isinstance(layer, nn.LSTM | nn.LSTMCell)
    return (hidden, torch.randn(*batch, layer.hidden_size)) if has_cell else hidden


@pairwise(
    isa=ISAS,
    kind=KINDS,
    layers=[1, 2],
    bidirectional=[False, True],
    bias=[True, False],
    form=["time major", "batch first", "unbatched", "sorted", "unsorted"],
    has_state=[False, True],
)
def test_layers(isa, kind, layers, bidirectional, bias, form, has_state):
    batch_first = form in ("batch first", "unsorted")
    ours, oracle = pair(kind(32, 64, layers, bias, batch_first, bidirectional=bidirectional))
    x = torch.randn({"time major": (7, 5, 32), "unbatched": (7, 32)}.get(form, (5, 7, 32)))
    if form.endswith("sorted"):
        lengths = LENGTHS if form == "unsorted" else sorted(LENGTHS, reverse=True)
        x = pack_padded_sequence(x, lengths, True, enforce_sorted=form == "sorted")
    states = states_for(ours, *([] if form == "unbatched" else [5])) if has_state else None
    ours.flatten_parameters()
    runs = layers * (1 + bidirectional)
    calls = assert_agrees(ours, oracle, x, states)
    assert calls == {"packed_linear": runs, "packed_recurrence": runs}
    if isinstance(x, PackedSequence):
        assert_same_bits(ours(x, states)[0][1:], x[1:])


@pairwise(kind=CELLS, batch=[(), (1,), (9,)], bias=[True, False], has_state=[False, True])
def test_cells(kind, batch, bias, has_state):
    ours, oracle = pair(kind(32, 64, bias))
    states = states_for(ours, *batch) if has_state else None
    calls = assert_agrees(ours, oracle, torch.randn(*batch, 32), states)
    assert calls == {"packed_linear": 1, "packed_recurrence": 1}


@pairwise(isa=ISAS, kind=KINDS, packing=[("R8", 19, 45), ("R8", 300, 130), ("Q4_0", 96, 160)])
def test_any_size_and_format(isa, kind, packing):
    format, inputs, cells = packing
    ours, oracle = pair(kind(inputs, cells, bidirectional=True), format)
    assert_same_gradients(ours, oracle, lambda layer, x: layer(x), torch.randn(3, 9, inputs))
    assert_agrees(ours, oracle, torch.randn(3, 9, inputs))


def test_a_few_inputs_keep_their_dense_matrix():
    ours, oracle = pair(nn.LSTM(3, 32, 2, bidirectional=True))
    calls = assert_agrees(ours, oracle, torch.randn(4, 2, 3))
    assert calls == {"packed_linear": 2, "packed_recurrence": 4}


@each(KINDS)
def test_int8_stays_near_over_many_steps(kind):
    ours, oracle = pair(kind(32, 64, 2), activations="int8")
    assert_agrees(ours, oracle, torch.randn(200, 2, 32), tolerance=0.03)


@each(KINDS)
def test_the_composite_and_half_precision(kind):
    ours, oracle = pair(kind(32, 64, bidirectional=True))
    x = pack_padded_sequence(torch.randn(5, 5, 32), LENGTHS, enforce_sorted=False)
    with cpuops.disabled():
        assert not assert_agrees(ours, oracle, x)
    assert_agrees(ours.bfloat16(), oracle, x.to(torch.bfloat16), tolerance=0.02)
    assert {each.dtype for each in floats_in(ours(x.to(torch.bfloat16)))} == {torch.bfloat16}


@each(KINDS)
def test_gradients_reach_inputs_states_and_biases(kind):
    ours, oracle = pair(kind(32, 64, 2, bidirectional=True))

    def call(layer, x, *states):
        states = states if len(states) == 2 else states[0]
        return layer(x, states), layer(pack_padded_sequence(x, LENGTHS, False, False), states)

    assert_same_gradients(
        ours, oracle, call, torch.randn(5, 5, 32), *floats_in(states_for(ours, 5))
    )


@each(CELLS)
def test_gradients_of_cells(kind):
    ours, oracle = pair(kind(32, 64))
    assert_same_gradients(ours, oracle, lambda cell, x: cell(x, cell(x)), torch.randn(3, 32))


def test_dropout_is_between_the_layers_in_training():
    ours, oracle = pair(nn.GRU(32, 64, 2, dropout=1.0))
    x = torch.randn(4, 3, 32)
    without = ours(x)[0]
    assert_agrees(ours, oracle, x)
    assert_agrees(ours.train(), oracle.train(), x)
    assert not torch.allclose(ours(x)[0], without)


@each(KINDS)
def test_a_sequence_has_the_same_bits_in_any_batch_on_any_threads(kind):
    ours, _ = pair(kind(32, 256, bidirectional=True), activations="int8")
    lengths = torch.arange(21) % 6 + 1
    x = torch.randn(6, 21, 32)
    x[0, 3, 0] = torch.nan
    run = torch.no_grad()(lambda: ours(pack_padded_sequence(x, lengths, enforce_sorted=False)))
    with threads(1):
        out, _ = expected = run()
    for count in (4, 8):  # a group of sequences each, and then a part of every step
        with threads(count):
            assert_same_bits(floats_in(run()), floats_in(expected), equal_nan=True)
    with threads(4):
        assert jobs_of(run).count((4, 4, 4)) == 2
    padded, _ = nn.utils.rnn.pad_packed_sequence(out)
    for i in (0, 4, 20):
        assert_same_bits(ours(x[: lengths[i], i])[0], padded[: lengths[i], i])
    assert padded.isnan().any(2).any(0).nonzero().tolist() == [[3]]


def test_an_empty_batch():
    ours, oracle = pair(nn.LSTM(32, 64))
    assert_agrees(ours, oracle, torch.randn(3, 0, 32))


def test_autocast_keeps_a_cells_state_in_its_precision():
    ours, oracle = pair(nn.LSTMCell(32, 64))
    x, states = torch.randn(3, 32), states_for(ours, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert_agrees(ours, oracle, x, states, tolerance=0.02)
        assert [state.dtype for state in ours(x, states)] == [torch.float32] * 2


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0", "weight_hr_l0"])
def test_a_weight_may_be_swapped_for_a_dense_one(name):
    ours, oracle = pair(KINDS["projected"](32, 64))
    x, weight = torch.randn(4, 3, 32), torch.randn(getattr(ours, name).shape) / 8
    found = torch.func.functional_call(ours, {name: weight}, x)
    assert_all_near(found, torch.func.functional_call(oracle, {name: weight.double()}, x.double()))


def test_a_stored_rotation_takes_effect():
    ours, oracle = pair(nn.GRU(32, 64))
    signs = (torch.randint(2, (64,)) * 2 - 1).to(torch.int8)
    rotation = {"rotation_signs": signs, "rotation_block_size": torch.tensor(1)}
    ours.load_state_dict(ours.state_dict() | {f"weight_hh_l0.{k}": x for k, x in rotation.items()})
    oracle.weight_hh_l0.data *= signs
    assert_agrees(ours, oracle, torch.randn(4, 3, 32))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
def test_an_exported_program_takes_any_length_and_gives_gradients(mode):
    ours, _ = pair(nn.LSTM(32, 64, bidirectional=True), activations="int8")
    model, shapes = nn.Sequential(ours), ({0: torch.export.Dim("steps", min=2)},)
    with mode():
        program = torch.export.export(model, (torch.randn(4, 3, 32),), dynamic_shapes=shapes)
    assert program.graph_module.code.count("cpuops.packed_recurrence") == 2
    x = torch.randn(9, 3, 32, requires_grad=True)
    outs = [module(x)[0] for module in (program.module(), model)]
    assert_same_bits(*outs)
    assert_same_bits(*(torch.autograd.grad(out.sum(), x) for out in outs))


def test_bad_input_is_named():
    (lstm, _), (cell, _) = pair(nn.LSTM(32, 64)), pair(nn.GRUCell(32, 64))
    x, state = torch.randn(4, 3, 32), torch.randn(1, 3, 64)
    with pytest.raises(ValueError, match=r"input_size = 32 .* got \[4, 3, 31\]"):
        lstm(x[..., 1:])
    with pytest.raises(ValueError, match="input must have 1 or 2 axes"):
        cell(x)
    with pytest.raises(TypeError, match="hx must be a pair"):
        lstm(x, state)
    with pytest.raises(ValueError, match=r"hx must have shape .*\[1, 3, 64\], got \[1, 2, 64\]"):
        lstm(x, (state, state[:, 1:]))
    with pytest.raises(TypeError, match="input must have a floating-point dtype"):
        lstm(x.long())


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.GRUCell])
def test_a_layer_that_is_the_model_is_packed_in_place(kind):
    layer, x = kind(32, 32), torch.randn(5, 32)
    expected = layer(x)[0]
    assert len(cpuops.quantize(layer).replaced) == 1
    assert isinstance(layer, kind) and isinstance(layer, cpuops.packed.PackedModule)
    assert 0 < (layer(x)[0] - expected).norm() < 0.03 * expected.norm()
    cpuops.transformers.dequantize(layer)
    assert type(layer) is kind


def test_a_gru_has_torchs_dtypes_under_autocast():
    ours, x = nn.GRU(32, 32), torch.randn(5, 2, 32)
    with torch.autocast("cpu"):
        expected = [each.dtype for each in ours(x)]
        cpuops.quantize(ours)
        assert [each.dtype for each in ours(x)] == expected
