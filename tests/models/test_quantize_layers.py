"""The kinds of layer that `quantize` packs, against torch's own with the same rounded weights."""

import copy
import io
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torch_cpuops as cpuops
from tests.models.small_models import native_calls
from tests.pairwise import pairwise
from tests.support import BACKENDS, OpsCalled, assert_same_bits
from torch_cpuops.packed import PackedModule, PackedTensor
from torch_cpuops.transformers import dequantize

IDS = torch.tensor([[5, 9, 3, 40, 7, 11]])


def error(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return (found.double() - expected.double()).norm() / expected.double().norm()


def packed_and_dense(layer, format="R8", activations="float"):
    model = nn.Sequential(layer)
    assert not cpuops.quantize(model, format, activations=activations).left
    assert isinstance(model[0], type(layer)) and isinstance(model[0].weight, PackedTensor)
    assert error(model[0].weight.clone(), layer.weight) < 0.02
    layer.weight.data = model[0].weight.clone()
    return model[0], layer


CONVOLUTIONS = {
    "1x1": (lambda: nn.Conv2d(70, 130, 1), (2, 70, 27, 25)),
    "strided": (lambda: nn.Conv2d(64, 144, 1, (2, 3), dilation=2, bias=False), (2, 64, 9, 11)),
    "one position": (lambda: nn.Conv2d(64, 144, 1, padding="same"), (3, 64, 1, 1)),
    "patches": (lambda: nn.Conv2d(3, 128, (4, 7), (4, 7)), (2, 3, 18, 30)),
    "frames": (lambda: nn.Conv1d(32, 144, 2, 2, padding="valid"), (2, 32, 39)),
    "tubes": (lambda: nn.Conv3d(8, 128, (1, 3, 3), (2, 3, 3)), (2, 8, 3, 10, 9)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution(name):
    make, shape = CONVOLUTIONS[name]
    (layer, dense), x = packed_and_dense(make()), torch.randn(shape)
    last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    for each in (x, last, x[0], last[0], x[:0], x.flip(-1).mT.contiguous().mT):
        for needs_gradients in (False, True):
            with torch.set_grad_enabled(needs_gradients), native_calls() as calls:
                found = layer(each)
            assert sum(calls.values()) == 1 and not calls["packed_embedding"]
            torch.testing.assert_close(found, expected := dense(each), atol=1e-5, rtol=1e-5)
            assert found.is_contiguous() == expected.is_contiguous()
    x.requires_grad_()
    gradients = [torch.autograd.grad(m(x).square().sum(), x) for m in (layer, dense)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    own_call = dense._conv_forward(x, layer.weight, layer.bias)
    torch.testing.assert_close(own_call, dense(x))
    for bad in (x[:, 1:], x[0, 0], x[..., :0]):
        with pytest.raises(RuntimeError, match="channels"):
            layer(bad)


@pytest.mark.parametrize("format", ["R8", "Q4_0"])
def test_a_convolution_has_the_same_bits_in_any_layout(format, isa, dtype):
    model, x = nn.Sequential(nn.Conv2d(96, 90, 1)).to(dtype), torch.randn(2, 96, 25, 25).to(dtype)
    expected = model(x)
    cpuops.quantize(model, format)
    with torch.no_grad(), native_calls() as calls:
        found = model(x)
    assert calls == {"_packed_linear_by_channel": 1}
    assert error(found, expected) < (0.02 if format == "R8" else 0.1)
    assert torch.equal(found, model(x.contiguous(memory_format=torch.channels_last)))


def test_a_small_convolution_runs_on_its_expanded_weight():
    (layer, dense), x = (
        packed_and_dense(nn.Conv2d(16, 96, 1), activations="int8"),
        torch.randn(2, 16, 5, 5),
    )
    with torch.inference_mode():
        assert torch.equal(layer(x), dense(x))
    layer(x.requires_grad_()).sum().backward()
    other, dense = packed_and_dense(nn.Conv2d(16, 96, 1))
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), dense(x))


def test_other_convolutions_are_left_and_named():
    model = nn.Sequential(
        nn.Conv2d(64, 64, 3),
        nn.Conv2d(64, 64, 1, padding=1),
        nn.Conv1d(64, 64, 2, 2, dilation=2),
        nn.Conv2d(64, 64, 1, groups=2),
        nn.ConvTranspose2d(64, 64, 1),
    )
    report = cpuops.quantize(model)
    assert [entry.name for entry in report.left] == ["0", "1", "2"]
    assert [entry.name for entry in report.others] == ["3", "4"]


@pairwise(
    mode=["sum", "mean", "max"],
    padding_idx=[None, 3],
    count=[12, 120],  # fewer indices than rows, and more
    width=[40, 64],
    backend=BACKENDS,
)
def test_a_bag_of_embeddings(mode, padding_idx, count, width, backend):
    has_last = padding_idx is None
    layer, dense = packed_and_dense(
        nn.EmbeddingBag(20, width, mode=mode, padding_idx=padding_idx, include_last_offset=has_last)
    )
    ids, offsets = torch.randint(20, (count,)), torch.tensor([0, 2, 2, 7, count])
    ids[:3] = 3
    nested = torch.nested.nested_tensor_from_jagged(ids, offsets)
    for inputs in ((ids, offsets), (ids.int(), offsets.int()), (ids.view(-1, 4),), (nested,)):
        torch.testing.assert_close(layer(*inputs), dense(*inputs))
    with OpsCalled() as recorder:
        layer(ids, offsets)
    assert recorder.names == ([] if backend == "composite" else ["_packed_bags"])
    for inputs in ((ids + 20, offsets), (ids, offsets + 1), (ids,), (ids.view(-1, 4), offsets)):
        with pytest.raises((IndexError, RuntimeError, ValueError)):
            layer(*inputs)
    if mode == "sum":
        scales = torch.randn(count, requires_grad=True)
        results = [each(ids, offsets, per_sample_weights=scales) for each in (layer, dense)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(layer(ids, offsets, scales.detach()), results[1])
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), scales) for y in results))


class Scaled(nn.Embedding):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.scale = nn.Buffer(torch.tensor(3.0))

    def forward(self, ids, shift=0):
        return super().forward(ids + shift) * self.scale


class Growing(nn.Embedding):
    def forward(self, ids):
        if ids.max() >= len(self.weight):
            self.weight = nn.Parameter(self.weight.repeat(2, 1))
        return super().forward(ids)


def test_a_table_that_builds_itself_a_longer_weight():
    layer, dense = packed_and_dense(Growing(32, 32))
    assert torch.equal(layer(IDS), dense(IDS))
    assert type(layer) is Growing


def test_subclasses_that_would_be_slow_or_wrong_are_left():
    class Masked(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.tril())

    class Standardized(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, weight - weight.mean(), bias)

    class Initialized(nn.Linear):
        def reset_parameters(self):
            nn.init.eye_(self.weight)

    clashing = Scaled(64, 64)
    clashing.block_size = 4
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    layers = Masked(64, 64), Standardized(64, 64, 1), clashing, normed, Initialized(64, 64)
    model = nn.Sequential(*layers)
    assert [entry.name for entry in cpuops.quantize(model).replaced] == ["4"]
    assert isinstance(model[4], Initialized)


class Mixed(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.table, self.bag = Scaled(50, 64), nn.EmbeddingBag(50, 64, padding_idx=3)
        self.point, self.patch = nn.Conv1d(64, 64, 1), nn.Conv2d(32, 96, 2, 2)
        self.post_init()

    def forward(self, ids):
        x = self.table(ids, shift=1) + self.bag(ids)[:, None]
        return self.patch(self.point(x.mT).view(1, 32, 2, -1))


@pytest.fixture
def mixed():
    model = Mixed(transformers.PreTrainedConfig()).eval()
    expected = model(IDS)
    assert len(cpuops.quantize(model).replaced) == 4
    assert error(model(IDS), expected) < 0.04
    return model


def test_copies_and_stored_forms(mixed, tmp_path):
    mixed.patch.activations = "float"
    mixed.save_pretrained(tmp_path)
    cpuops.quantize(loaded := Mixed(mixed.config).eval())
    loaded.patch.activations = "float"
    torch.save(mixed.state_dict(), file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    copies = copy.deepcopy(mixed), pickle.loads(pickle.dumps(mixed))
    for again in (*copies, loaded, Mixed.from_pretrained(tmp_path)):
        assert repr(again) == repr(mixed)
        assert [type(each) for each in again.children()] == [type(m) for m in mixed.children()]
        assert_same_bits(again(IDS), mixed(IDS))


def test_dense_weights_load_and_come_back(mixed):
    other = Mixed(mixed.config).eval()
    mixed.load_state_dict(other.state_dict())
    assert error(mixed(IDS), other(IDS)) < 0.04
    dequantize(mixed)
    assert repr(mixed) == repr(other)
    assert error(mixed(IDS), other(IDS)) < 0.03


def test_tracing(mixed):
    expected = mixed(IDS)
    compiled = torch.compile(mixed, backend="aot_eager", fullgraph=True)
    for traced in (compiled, torch.export.export(mixed, (IDS,)).module()):
        assert torch.equal(traced(IDS), expected)


def test_lora(mixed):
    before = mixed(IDS)
    config = peft.LoraConfig(target_modules=["point", "patch"], init_lora_weights=False)
    model = peft.get_peft_model(mixed, config)
    (tuned := model(IDS)).square().sum().backward()
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)
    merged = model.merge_and_unload()
    assert isinstance(merged.patch, PackedModule)
    assert error(merged(IDS), tuned) < 0.04 < error(before, tuned) / 4


SEQ2SEQ = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "scale_embedding": True}
SEQ2SEQ |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "max_position_embeddings": 64}
DECODER = {"hidden_size": 64, "num_hidden_layers": 1}
FAMILIES = {
    "gemma3_text": DECODER | {"intermediate_size": 64, "head_dim": 16},
    "mamba": DECODER | {"time_step_rank": 16},
    "bart": SEQ2SEQ,
    "m2m_100": SEQ2SEQ,
    "t5": {"d_model": 64, "d_ff": 96, "d_kv": 8, "num_layers": 1},
}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_scaled_embeddings_and_weights_that_a_parent_reads(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, vocab_size=64, **FAMILIES[family])
    auto, inputs = transformers.AutoModelForCausalLM, {"input_ids": IDS}
    if config.is_encoder_decoder:
        auto, inputs = transformers.AutoModelForSeq2SeqLM, inputs | {"decoder_input_ids": IDS}
    model = auto.from_config(config).eval()
    expected = model(**inputs).logits
    report = cpuops.quantize(model)
    assert all("relative_attention_bias" in entry.name for entry in report.left)
    assert error(found := model(**inputs).logits, expected) < 0.05
    model.save_pretrained(tmp_path)
    for each in (model, auto.from_pretrained(tmp_path)):
        each.tie_weights()
        assert each.lm_head.weight is each.get_input_embeddings().weight
        assert each.lm_head.format == "Q8_0"
        assert torch.equal(each(**inputs).logits, found)


PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w, x.new_ones(48)),
    "strided linear": lambda x, w: F.linear(x.transpose(0, 1), w),
    "transposed": lambda x, w: x @ w.T,
    "as in Mamba": lambda x, w: w @ x.mT,
    "vector": lambda x, w: w @ x[0, 0],
    "untransposed": lambda x, w: x[..., :48] @ w,
    "left and transposed": lambda x, w: w.t() @ x[0, :, :48].T,
    "einsum": lambda x, w: torch.einsum("btk,nk->btn", x, w),
    "scaled": lambda x, w: torch.addmm(x[0, :, :48], x[1], w.T, alpha=2, beta=-3),
}


@pytest.mark.parametrize("format", ["R8", "Q8_0"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_the_weight_does_not_expand_it(name, format):
    layers, product = packed_and_dense(nn.Linear(96, 48), format, "int8"), PRODUCTS[name]
    x, results = torch.randn(2, 5, 96, requires_grad=True), []
    with native_calls() as calls:
        for layer in layers:
            y = product(x, layer.weight)
            with torch.inference_mode():
                again = product(x.detach(), layer.weight)
            results.append((y, again, *torch.autograd.grad(y.square().sum(), x)))
    assert set(calls) - {"_refuse_pointer"} == {"packed_linear", "packed_linear_backward"}
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


def test_a_product_with_part_of_the_weight_or_a_wrong_factor():
    layer, dense = packed_and_dense(nn.Linear(64, 64))
    x = torch.randn(3, 64)
    for part in (slice(32), slice(32, None), slice(None, None, 2)):
        torch.testing.assert_close(x @ layer.weight[part].T, x @ dense.weight[part].T)
    torch.testing.assert_close(layer.weight @ layer.weight.T, dense.weight @ dense.weight.T)
    for bad in (x[:, 1:], x.bfloat16()):
        with pytest.raises(RuntimeError):
            bad @ layer.weight.T


class ReadsTransposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([transformers.Conv1D(64, 64)])

    def forward(self, x):
        return x @ self.layers[0].weight


def test_a_transposed_weight_that_may_be_read_stays_as_it_is():
    model, x = ReadsTransposed(), torch.randn(3, 64)
    expected = model(x)
    assert "transposed" in cpuops.quantize(model).left[0].detail
    assert_same_bits(model(x), expected)
    cpuops.quantize(packed := nn.Sequential(*copy.deepcopy(model.layers)), "Q8_0")
    model.layers.load_state_dict(packed.state_dict())
    torch.testing.assert_close(model(x), x @ packed[0].weight.T)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("format", "change"), [("Q8_0", 0), ("Q8_0", 0.02), ("Q4_0", 0)])
def test_a_dense_table_that_was_saved_beside_a_packed_head_is_kept(format, change, order):
    def tied():
        layers = {"table": nn.Embedding(50, 64), "head": nn.Linear(64, 50, bias=False)}
        layers["head"].weight = layers["table"].weight
        return nn.ModuleDict(list(layers.items())[::order])

    saved, model = tied(), tied()
    cpuops.quantize(saved, format, skip=["table"])
    saved.table.weight.data[5] += change
    cpuops.quantize(model)
    model.load_state_dict(saved.state_dict())
    assert (model.head.weight is model.table.weight) == (format == "Q8_0" and not change)
    assert_same_bits(model.head.blocks, saved.head.blocks)
    errors = model.table.weight - saved.table.weight
    assert errors.norm() < 0.01 * saved.table.weight.norm() and errors[5].mean().abs() < 0.005


def test_layers_take_their_input_by_torchs_name():
    model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64))
    cpuops.quantize(model)
    assert_same_bits(model[1](input=model[0](input=IDS)), model(IDS))


def test_float_activations_reach_layers_that_are_packed_already():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    cpuops.quantize(model)
    cpuops.quantize(model, activations="float", skip=["1"])
    cpuops.quantize(model)
    assert [layer.activations for layer in model] == ["float", "int8"]


def test_an_images_patches_are_not_rounded():
    model = nn.Sequential(nn.Conv2d(3, 128, 8, 8), nn.Conv2d(128, 128, 2, 2))
    cpuops.quantize(model)
    assert [layer.activations for layer in model] == ["float", "int8"]


def test_the_report_counts_a_small_convolutions_expanded_copy():
    assert "0.524 MB before, 0.664 MB after" in repr(
        cpuops.quantize(nn.Sequential(nn.Conv2d(2048, 64, 1, bias=False)))
    )
