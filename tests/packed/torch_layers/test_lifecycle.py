"""The packed forms of torch's layers, stored, copied, cast and made dense again."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn

import torch_cpuops as cpuops
from tests.packed.torch_layers.pairs import FORMAT, assert_all_near, without_expanding
from tests.support import assert_same_bits
from torch_cpuops import packed
from torch_cpuops.transformers import dequantize


class EveryKind(transformers.PreTrainedModel):
    config_class = transformers.PretrainedConfig

    def __init__(self, config=None):
        super().__init__(config or transformers.PretrainedConfig())
        self.lstm = nn.LSTM(32, 64, 2, bidirectional=True, proj_size=32, batch_first=True)
        self.gru = nn.GRU(64, 32, bias=False, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.attention = nn.MultiheadAttention(32, 2, add_bias_kv=True, kdim=64, batch_first=True)
        self.lstm_cell, self.gru_cell = nn.LSTMCell(32, 32), nn.GRUCell(3, 32)
        self.post_init()
        self.eval()

    @torch.no_grad()
    def forward(self, x):
        keys = self.lstm(x)[0]
        x = self.encoder(self.gru(keys)[0])
        x = self.attention(x, keys, x)[0][:, 0]
        return self.gru_cell(x[:, :3], self.lstm_cell(x)[0])


pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

X = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0))


def quantized(format=FORMAT, **options):
    report = cpuops.quantize(model := EveryKind(), format, **options)
    assert all(entry.kind == "LayerNorm" for entry in report.left)
    return model


def assert_same_model(again, model):
    assert repr(again) == repr(model)
    with without_expanding():
        assert_same_bits(again(X), model(X))


def wide_matrices(model):
    return [weight for weight in model.parameters() if weight.dim() == 2 and weight.size(1) > 3]


def test_classes_and_names_stay_and_dense_weights_go():
    model = EveryKind()
    kinds = {name: type(module) for name, module in model.named_children()}
    names = [name for name, _ in model.named_parameters()]
    matrices = list(map(weakref.ref, wide_matrices(model)))
    cpuops.quantize(model, FORMAT)
    gc.collect()
    assert all(isinstance(model.get_submodule(name), kind) for name, kind in kinds.items())
    assert [name for name, _ in model.named_parameters()] == names
    assert all(isinstance(w, packed.PackedTensor) for w in wide_matrices(model))
    assert not any(matrix() is not None for matrix in matrices)
    assert model.lstm.all_weights[1][0] is model.lstm.weight_ih_l0_reverse


def test_copies_and_state_dicts():
    model = quantized()
    assert_same_model(copy.deepcopy(model), model)
    assert_same_model(pickle.loads(pickle.dumps(model)), model)
    assert {"gru.weight_hh_l0.blocks", "encoder.self_attn.in_proj_weight.format"} < {
        *model.state_dict()
    }
    for assign in (False, True):
        other = quantized("Q4_0")
        other.load_state_dict(model.state_dict(), assign=assign)
        assert_same_model(other, model)


def test_a_dense_state_dict_loads():
    model, dense = quantized(activations="float"), EveryKind()
    model.load_state_dict(dense.state_dict())
    assert_all_near(model(X), dense(X), 0.02)


def test_casts_and_dequantize():
    model = quantized(activations="float")
    expected = model(X)
    assert_all_near(copy.deepcopy(model).double()(X.double()), expected.double())
    assert_all_near(copy.deepcopy(model).half()(X.half()), expected, 0.02)
    assert copy.deepcopy(model).to("meta")(X.to("meta")).shape == expected.shape
    dequantize(model)
    assert not any(isinstance(module, packed.PackedModule) for module in model.modules())
    assert_all_near(pickle.loads(pickle.dumps(model))(X), expected)
    EveryKind().load_state_dict(model.state_dict())


class SizedLSTM(nn.LSTM):
    def __init__(self):
        super().__init__(32, 32)


def test_a_subclass_that_only_sets_sizes_is_packed():
    model = nn.Sequential(SizedLSTM())
    assert cpuops.quantize(model).replaced
    assert isinstance(model[0], SizedLSTM)
    assert_same_model(pickle.loads(pickle.dumps(model)), model)


def test_save_pretrained(tmp_path):
    model = quantized(activations="float")
    model.save_pretrained(tmp_path)
    again, problems = EveryKind.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())
    assert_same_model(again, model)
