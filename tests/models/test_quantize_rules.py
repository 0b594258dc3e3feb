"""What `quantize` promises of any model: its formats, its failures, its memory and its report."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import torch_cpuops as cpuops
from torch_cpuops import PackedLinear
from torch_cpuops.packed import planning

IDS = torch.tensor([[1, 0, 1]])


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.types = nn.Embedding(100, 64), nn.Embedding(2, 64)
        self.start = nn.Parameter(torch.randn(1, 1, 64))
        self.norm, self.hidden, self.head = nn.LayerNorm(64), nn.Linear(64, 128), nn.Linear(128, 2)

    def forward(self, ids):
        return self.head(self.hidden(self.norm(self.words(ids) + self.types(ids) + self.start)))


def test_the_formats_of_the_default():
    sizes = {"table": (99, 64), "odd table": (99, 300)}
    model = nn.ModuleDict({"head": nn.Linear(64, 99), "odd head": nn.Linear(300, 99)})
    model.update({name: nn.Embedding(*size) for name, size in sizes.items()})
    model.update({"pixels": nn.Linear(784, 16), "few": nn.Linear(3, 64)})
    model["head"].weight, model["odd head"].weight = (model[name].weight for name in sizes)
    report = cpuops.quantize(model, activations="float")
    assert [entry.detail for entry in report.replaced] == ["Q8_0", "R8", "Q8_0", "R8", "R8"]
    assert [entry.name for entry in report.left] == ["few"]
    assert model["head"].weight is model["table"].weight
    assert model["odd head"].weight is model["odd table"].weight
    assert model["pixels"].activations == "float"


def test_raw_features():
    model, x = nn.Sequential(nn.Linear(300, 64)), torch.randn(32, 300)
    x[:, 0] *= 5e4
    model[0].weight.data[:, 0] *= 1e-5
    expected = model(x)
    cpuops.quantize(model)
    assert (model(x) - expected).norm() < 0.015 * expected.norm()


def test_a_state_dict_in_q8_0_loads_under_the_default():
    old, new = Classifier(), Classifier()
    assert not cpuops.quantize(old, "Q8_0", activations="float").left
    report = cpuops.quantize(new, activations="float")
    assert [entry.name for entry in report.left] == ["types", "head"]
    repacked = copy.deepcopy(new)
    cpuops.quantize(repacked, "Q4_0", activations="float")
    for model in (new, repacked):
        model.load_state_dict(old.state_dict())
        assert model.hidden.format == "Q8_0"
        torch.testing.assert_close(model(IDS), old(IDS))
    state = old.state_dict()
    with pytest.raises(RuntimeError, match=r"head.blocks: expected a matrix of shape \[2, 128\]"):
        new.load_state_dict(state | {"head.blocks": state["types.blocks"]})


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_changes_nothing(value):
    model = Classifier()
    model.hidden.weight.data[5, 7] = value
    before = list(model.modules())
    for pack in (cpuops.quantize, cpuops.pq2.convert):
        with pytest.raises(ValueError, match="hidden has a weight that is NaN or infinite"):
            pack(model)
    with pytest.raises(ValueError, match="activations"):
        cpuops.quantize(model, skip=["hidden"], activations="int4")
    assert list(model.modules()) == before
    assert cpuops.quantize(model, skip=["hidden"]).replaced


def test_weights_too_large_for_r8_are_found_before_any_swap():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 64))
    model[1].weight.data[:, 0] = 1e31
    assert [entry.name for entry in cpuops.quantize(model).left] == ["1"]


def test_each_dense_weight_is_freed_before_the_next_is_packed(monkeypatch):
    model = nn.Sequential(nn.Linear(3, 32), *(nn.Linear(32, 32) for _ in range(4)))
    weights, alive, stock = [weakref.ref(each.weight) for each in model[1:]], [], planning.rounded

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return stock(*arguments)

    monkeypatch.setattr(planning, "rounded", counting)
    gc.disable()
    try:
        cpuops.quantize(model)
    finally:
        gc.enable()
    assert alive == [4, 3, 2, 1]


def test_an_interrupt_leaves_a_whole_model_that_another_call_finishes(monkeypatch):
    model, stock = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))), planning.rounded
    model[2].weight = model[0].weight
    cpuops.quantize(finished := copy.deepcopy(model))

    def interrupted(*arguments):
        if isinstance(model[0], PackedLinear):
            raise KeyboardInterrupt
        return stock(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(planning, "rounded", interrupted)
        cpuops.quantize(model)
    assert model[0].weight is model[2].weight and type(model[1]) is nn.Linear
    assert [entry.name for entry in cpuops.quantize(model).replaced] == ["1"]
    assert torch.equal(model(x := torch.randn(32)), finished(x))


def test_the_report():
    model = Classifier()
    report = cpuops.quantize(model)
    assert [entry.name for entry in report.others] == ["", "norm"]
    *_, types, head, start, norm, summary = str(report).splitlines()
    assert (types, head) == ("dense Embedding: types", "dense Linear: head")
    assert (start, norm) == ("dense Classifier: the model itself", "dense LayerNorm: norm")
    size = model.words.packed_data.nbytes + model.hidden.packed_data.nbytes + 4 * 706
    assert summary == (
        f"95.3% of 15,298 weights are packed: 0.061 MB before, {size / 1e6:.3f} MB after"
    )
    again = str(cpuops.quantize(model))
    assert "packed already: 1 PackedEmbedding in Q8_0, 1 PackedLinear in R8" in again
    assert "95.3%" in again


def test_the_report_names_a_stack_of_layers_once():
    model = nn.ModuleList(nn.ModuleDict({"norm": nn.LayerNorm(8)}) for _ in range(12))
    assert "dense LayerNorm: *.norm\n0.0% of 192" in str(cpuops.quantize(model))
