"""`CpuOpsConfig` gives what `quantize` makes of the dense model, without ever holding that."""

import pickle
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

import torch_cpuops as cpuops
from tests.models import small_models
from tests.support import assert_same_bits, run_python
from torch_cpuops.packed import Arrivals
from torch_cpuops.transformers import CpuOpsConfig, describe_plan

from .test_round_trips import TOKENS, assert_same_model, is_tied, reloaded

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
ROUTED = {"intermediate_size": 64}


def saved(folder, family="llama", dtype=torch.float32, **settings):
    small_models.build(family, **settings).to(dtype).save_pretrained(folder, max_shard_size="40KB")
    return folder


def both_ways(folder, format="R8", kind=AutoModelForCausalLM, packing=(), **options):
    models = []
    for config in (CpuOpsConfig(format, **dict(packing)), None):
        torch.manual_seed(0)  # for a new head
        models.append(kind.from_pretrained(folder, quantization_config=config, **options))
    cpuops.quantize(models[1], format, **dict(packing))
    for parameter in models[1].parameters():
        if type(parameter) is torch.nn.Parameter:  # A product's rounding depends on the address.
            parameter.data = parameter.data.clone()
    assert models[0].config.to_dict() == models[1].config.to_dict()
    assert repr(models[0]) == repr(models[1])
    assert_same_bits(models[0].state_dict(), models[1].state_dict())
    return models


def rewrite(folder, change):
    tensors = {}
    for file in folder.glob("model*.safetensors*"):
        if file.suffix == ".safetensors":
            tensors |= {key: x.clone() for key, x in load_file(file).items()}
        file.unlink()
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture
def most_alive(monkeypatch):
    """The most dense matrices, of those that were read, that existed together."""
    stock, alive, counts = Arrivals.receive, [], []

    def receive(self, name, value):
        alive.append(weakref.ref(value.untyped_storage()))
        counts.append(sum(each() is not None for each in alive))
        return stock(self, name, value)

    monkeypatch.setattr(Arrivals, "receive", receive)
    return lambda: max(counts)


@pytest.mark.parametrize(
    ("family", "format", "settings", "together"),
    [
        ("llama", "R8", {"tie_word_embeddings": True}, 1),
        ("llama", "Q4_K_M", {"tie_word_embeddings": True, **WIDE}, 1),
        ("phi3", "Q5_K_S", WIDE, 1),
        ("gemma3", "Q8_0", {"tie_word_embeddings": True, **ROUTED}, 1),
        ("gpt2", "Q4_0", {"tie_word_embeddings": True}, 1),
        ("mixtral", "Q4_K_M", ROUTED, 2),  # Its checkpoint has a tensor for each expert.
        ("gpt_oss", "R8", ROUTED, 6),  # with the biases of both layers
        ("t5", "R8", {"tie_word_embeddings": True}, 3),  # Its tables of positions stay dense.
    ],
)
def test_each_weight_is_packed_as_it_is_read(
    family, format, settings, together, tmp_path, most_alive
):
    folder = saved(tmp_path, family, torch.bfloat16, **settings)
    assert len(list(folder.glob("*.safetensors"))) > 1
    kind = transformers.AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM
    model, expected = both_ways(folder, format, kind, dtype=torch.float32)
    assert_same_model(model, expected)
    assert most_alive() <= together
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    assert (head.weight is embedding.weight) == settings.get("tie_word_embeddings", False)


def test_it_is_saved_tuned_and_pickled_as_any_packed_model(tmp_path):
    folder = saved(tmp_path / "dense", dtype=torch.bfloat16, tie_word_embeddings=True)
    model, expected = both_ways(folder, packing={"skip": "*.o_proj", "activations": "float"})
    assert model.dtype is torch.bfloat16 and describe_plan(model) == describe_plan(expected)
    assert_same_model(pickle.loads(pickle.dumps(model)), expected)
    assert_same_model(reloaded(model, tmp_path / "packed"), expected)
    with pytest.warns(UserWarning, match="from the model will be used"):
        again = AutoModelForCausalLM.from_pretrained(
            tmp_path / "packed", quantization_config=CpuOpsConfig("Q4_0")
        )
    assert_same_model(again, expected)

    tuned = peft.get_peft_model(model.float(), peft.LoraConfig(target_modules="all-linear"))
    tuned(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(tuned.parameters(), lr=1).step()
    tuned.save_pretrained(tmp_path / "adapter")
    by_adapter = AutoModelForCausalLM.from_pretrained(
        tmp_path / "adapter", quantization_config=CpuOpsConfig(), dtype=torch.float32
    )
    beside = peft.PeftModel.from_pretrained(
        both_ways(folder, dtype=torch.float32)[1], tmp_path / "adapter"
    )
    assert_same_bits(*(small_models.logits(each, TOKENS) for each in (by_adapter, beside)))


@pytest.mark.parametrize("change", [0, 1])
def test_a_checkpoint_that_holds_both_of_a_tied_pair(change, tmp_path, most_alive):
    folder = saved(tmp_path, tie_word_embeddings=True, **WIDE)
    rewrite(folder, lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"] + change}))
    model, _ = both_ways(folder, "Q4_K_M")
    assert is_tied(model) == (not change)


def test_one_of_a_tied_pair_is_skipped(tmp_path):
    model, _ = both_ways(saved(tmp_path, tie_word_embeddings=True), packing={"skip": ["lm_head"]})
    assert type(model.lm_head) is torch.nn.Linear and model.model.embed_tokens.format == "Q8_0"


@pytest.mark.parametrize("packing", [{}, {"skip": "*.experts"}])
def test_experts_that_are_left_keep_their_weights(packing, tmp_path):
    model, _ = both_ways(saved(tmp_path, "mixtral"), packing=packing)  # 32 does not divide 48
    assert type(model.model.layers[0].mlp.experts.down_proj) is torch.nn.Parameter


def test_encoders_and_new_heads(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    for kind in (AutoModel, transformers.AutoModelForMaskedLM):
        model, expected = both_ways(tmp_path, kind=kind)
        assert_same_bits(model(TOKENS)[0], expected(TOKENS)[0])


def test_a_state_dict_in_place_of_files():
    dense = small_models.build("llama")
    options = {"config": dense.config, "state_dict": dense.state_dict()}
    assert_same_model(*both_ways(None, kind=type(dense), **options))


def test_what_is_wrong_is_named(tmp_path):
    def load(config):
        return AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)

    saved(tmp_path)
    with pytest.raises(ValueError, match="format"):
        CpuOpsConfig("Q7")
    with pytest.raises(TypeError, match="fromat"):
        CpuOpsConfig(fromat="Q4_0")
    with pytest.raises(ValueError, match="'head' matches no layer"):
        load(CpuOpsConfig(skip=["head"]))
    rewrite(tmp_path, lambda tensors: tensors["lm_head.weight"][0].fill_(torch.nan))
    with pytest.raises(ValueError, match="lm_head has a weight that is NaN"):
        load({"quant_method": "torch_cpuops"})
    rewrite(tmp_path, lambda tensors: tensors.update({"lm_head.weight": torch.ones(64, 32)}))
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(CpuOpsConfig())


@pytest.mark.slow
def test_it_may_be_imported_before_transformers(tmp_path):
    script = """
import sys
from torch_cpuops.transformers import CpuOpsConfig
from transformers import AutoModel
model = AutoModel.from_pretrained(sys.argv[1], quantization_config=CpuOpsConfig())
model.save_pretrained(sys.argv[1])
"""
    result = run_python("-c", script, str(saved(tmp_path)))
    assert result.returncode == 0, result.stderr
    assert "torch_cpuops" in (tmp_path / "config.json").read_text()
