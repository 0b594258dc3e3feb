"""What `save_gguf` refuses, and what a write that fails leaves behind."""

import os
import resource
import signal

import peft
import pytest
import torch
import transformers
from torch import nn

from torch_cpuops import load_gguf, save_gguf
from torch_cpuops.gguf.saving import container

from .comparing import logits_of
from .saved import tiny_tokenizer
from .vocabulary import TOKENS

OLD = b"an earlier model"
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}


def tiny(kind="llama", auto="AutoModelForCausalLM", **settings):
    tokens = {"vocab_size": len(TOKENS), "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **SIZES | HEADS | tokens | settings)
    return getattr(transformers, auto).from_config(config).eval()


def changed(path, value, kind="llama"):
    model = tiny(kind)
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, value)
    return model


def rope(**parameters):
    return tiny(rope_parameters={"rope_theta": 1e4, **parameters})


def with_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(tiny(), config)


def with_activated_lora():
    options = {
        "task_type": "CAUSAL_LM",
        "alora_invocation_tokens": [1],
        "target_modules": ["q_proj"],
    }
    return peft.get_peft_model(tiny(), peft.LoraConfig(**options))


REFUSED = {
    "type is 'olmo'": lambda: tiny("olmo"),
    "is a LlamaModel; expected a LlamaForCausalLM": lambda: tiny(auto="AutoModel"),
    "hidden_act is 'gelu'": lambda: tiny(hidden_act="gelu"),
    "attn_q.bias' has no place": lambda: tiny("qwen3", attention_bias=True),
    "is_causal is False": lambda: tiny(is_causal=False),
    "layer_types": lambda: tiny(
        "qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1
    ),
    "norm_topk_prob is False": lambda: tiny(
        "qwen3_moe", num_experts=8, moe_intermediate_size=32, norm_topk_prob=False
    ),
    "rope_parameters.*dynamic": lambda: rope(rope_type="dynamic", factor=2.0),
    "rope_parameters.*mscale": lambda: rope(
        rope_type="yarn",
        factor=2.0,
        original_max_position_embeddings=32,
        mscale=2.0,
        mscale_all_dim=1.0,
    ),
    "rope_parameters.*long_factor": lambda: rope(
        rope_type="longrope",
        short_factor=[1.0] * 16,
        long_factor=[2.0] * 16,
        factor=1.0,
        original_max_position_embeddings=32,
    ),
    "no place for 'lm_head.bias'": lambda: changed("lm_head", nn.Linear(64, len(TOKENS))),
    "no place for 'model.probe.weight'": lambda: changed("model.probe", nn.Linear(2, 2)),
    "'model.layers.1.mlp.act_fn' is a ReLU": lambda: changed(
        "model.layers.1.mlp.act_fn", nn.ReLU()
    ),
    "'blk.0.ffn_up.weight' has shape": lambda: changed(
        "model.layers.0.mlp.up_proj", nn.Linear(64, 32, bias=False)
    ),
    "type is 'llava'": lambda: transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(text_config=tiny().config, vision_config=SIZES | HEADS)
    ),
    "'model.norm' has variance_epsilon 1.0": lambda: changed("model.norm.variance_epsilon", 1.0),
    "self_attn' has scaling 9": lambda: changed("model.layers.1.self_attn.scaling", 9),
    "has top_k 4, but the config": lambda: changed("model.layers.0.mlp.gate.top_k", 4, "mixtral"),
    "meta device": lambda: tiny().to("meta"),
    "'prompt_encoder.* is outside": with_prompt,
    "cannot merge": with_activated_lora,
    "token": lambda: tiny(vocab_size=100),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_cause_and_writes_nothing(cause, tmp_path):
    with pytest.raises(ValueError, match=f"cannot write .*model.gguf: .*{cause}"):
        save_gguf(REFUSED[cause](), tiny_tokenizer(), tmp_path / "new" / "model.gguf")
    assert not list(tmp_path.iterdir())


def test_what_only_training_reads_is_no_cause(path):
    training = {"attention_dropout": 0.1, "router_jitter_noise": 0.1, "router_aux_loss_coef": 0.5}
    model = tiny("mixtral", **training)
    save_gguf(model, tiny_tokenizer(), path)
    torch.testing.assert_close(logits_of(load_gguf(path)), logits_of(model))


def test_bad_arguments(path):
    with pytest.raises(ValueError, match=r"Q4_K_M.*Q3_K_M"):
        save_gguf(tiny(), tiny_tokenizer(), path, "Q3_K_M")
    with pytest.raises(TypeError, match="transformers model, got Linear"):
        save_gguf(nn.Linear(2, 2), tiny_tokenizer(), path)
    with pytest.raises(ValueError, match="directory"):
        save_gguf(tiny(), tiny_tokenizer(), path.parent)


@pytest.mark.parametrize(("value", "format"), [(torch.nan, None), (1e6, "F16"), (1e9, "Q8_0")])
def test_a_value_that_does_not_fit_leaves_the_old_file(value, format, path):
    model = tiny()
    model.lm_head.weight.data[-1, -1] = value
    path.write_bytes(OLD)
    with pytest.raises(ValueError, match=r"tensor 'output\.weight'"):
        save_gguf(model, tiny_tokenizer(), path, format)
    assert path.read_bytes() == OLD and list(path.parent.iterdir()) == [path]


def test_a_full_disk_leaves_the_old_file(path):
    model, tokenizer, limits = tiny(), tiny_tokenizer(), resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_bytes(OLD)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save_gguf(model, tokenizer, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == OLD and list(path.parent.iterdir()) == [path]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_write_leaves_the_old_file_and_the_next_one_tidies(path):
    path.write_bytes(OLD)
    path.chmod(0o640)
    if (child := os.fork()) == 0:
        try:
            with container.replacing(path) as stream:
                stream.write(bytes(100_000))
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert path.read_bytes() == OLD and len(list(path.parent.iterdir())) == 2
    save_gguf(tiny(), tiny_tokenizer(), path)
    assert list(path.parent.iterdir()) == [path] and path.stat().st_mode & 0o777 == 0o640


def test_a_model_may_be_mapped_from_the_file_that_it_replaces(path):
    model = tiny()
    torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    before = logits_of(model)
    save_gguf(model, tiny_tokenizer(), path)
    assert torch.equal(logits_of(model), before)
    torch.testing.assert_close(logits_of(load_gguf(path)), before)
