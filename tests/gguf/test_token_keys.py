"""Keys that give a token a role, or that change the answer in another way."""

import pytest
import torch
import transformers

from tests.commands.test_commands import run
from torch_cpuops.commands import generate
from torch_cpuops.gguf import load_gguf, load_gguf_tokenizer

from .comparing import logits_of, relative_error
from .record_llama_cpp import MORE_TEXTS
from .test_tokenizer import load
from .tiny_models import PROMPT, Recipe, TinyModel
from .vocabulary import TOKENS, pair_metadata
from .writer import Contents

END = TOKENS.index("<|im_end|>")


@pytest.mark.parametrize("pre", ["qwen2", "gpt-2"])
@pytest.mark.parametrize("role", ["padding", "unknown", "bos", "eos"])
def test_a_role_does_not_hide_an_ordinary_token(path, tmp_path, role, pre):
    tokenizer = load(path, pre=pre, **{f"{role}_token_id": ord("l")})
    tokenizer.save_pretrained(tmp_path)
    for each in (tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path)):
        assert each.encode("hell l") == [TOKENS.index("hell"), *b" l"]
        assert each.decode([*b"al", END], skip_special_tokens=True) == "al"
        assert each.decode(each(["a", "abc"], padding=True).input_ids[0], True) == "a"


def test_a_marker_of_the_wrong_type_is_a_control_token(path):
    tokenizer = load(path, token_type=None, bos_token_id=263)
    assert tokenizer.encode("<|endoftext|><|im_start|>a<|im_end|>") == [262, 263, 97, 264]
    assert tokenizer.decode([262, 263, 97, 264], skip_special_tokens=True) == "a"


@pytest.mark.parametrize("pad", ["l", "<think>", "<|im_start|>"])
def test_a_pad_token_that_prompts_hold_is_not_masked(path, contents, pad):
    contents.metadata["tokenizer.ggml.padding_token_id"] = TOKENS.index(pad)
    model, prompt = load_gguf(contents.write(path)), torch.tensor([[97, TOKENS.index(pad), 98]])
    out = model.generate(prompt, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    assert relative_error(out.logits[0][0], model(prompt).logits[0, -1].detach()) < 0.05


def test_suppressed_tokens_never_come(path, contents, capsys):
    others = [token for token in range(len(TOKENS)) if token != ord("q")]
    contents.metadata["tokenizer.ggml.suppress_tokens"] = [*others, 9999]
    run(generate, contents.write(path), "-p", "hi", "-n", 4)
    assert capsys.readouterr().out == "qqqq\n"
    assert load_gguf(path).generate(PROMPT, max_new_tokens=4)[0, -4:].tolist() == [*b"qqqq"]
    contents.metadata["tokenizer.ggml.suppress_tokens"].append(ord("q"))
    with pytest.raises(ValueError, match="suppress_tokens' holds every token"):
        load_gguf(contents.write(path))


@pytest.mark.parametrize(
    ("key", "neutral", "value"),
    [
        ("pooling_type", 0, 3),
        ("use_parallel_residual", False, True),
        ("ssm.dt_b_c_rms", False, True),
    ],
)
def test_other_arithmetic_is_refused_by_name(path, contents, key, neutral, value):
    contents.metadata[f"qwen35.{key}"] = neutral
    load_gguf(contents.write(path))
    contents.metadata[f"qwen35.{key}"] = value
    with pytest.raises(ValueError, match=f"key 'qwen35.{key}' is {value}"):
        load_gguf(contents.write(path))


def test_routing_weights_that_are_not_renormalized(path):
    tiny = TinyModel(Recipe("qwen3moe"))
    tiny.contents.metadata["qwen3moe.norm_top_k_prob"] = False
    model, dense = load_gguf(tiny.contents.write(path), activations="float"), tiny.dense()
    for layer in dense.model.layers:
        layer.mlp.gate.norm_topk_prob = False
    out = model.generate(PROMPT, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    assert relative_error(out.logits[0][0], logits_of(dense)[-1]) < 1e-4

    contents = TinyModel(Recipe("qwen35moe")).contents
    contents.metadata["qwen35moe.norm_top_k_prob"] = False
    with pytest.raises(ValueError, match="norm_top_k_prob' is False"):
        load_gguf(contents.write(path))


def test_more_sampling_keys(path, contents):
    keys = {"penalty_repeat": 1.5, "penalty_last_n": 0, "mirostat": 2}
    contents.metadata |= {f"general.sampling.{key}": value for key, value in keys.items()}
    with pytest.warns(UserWarning, match="mirostat' is not supported"):
        assert load_gguf(contents.write(path)).generation_config.repetition_penalty in (None, 1)


@pytest.mark.parametrize(
    ("architecture", "model_type", "pre"),
    [
        ("qwen2", "qwen2", "deepseek-r1-qwen"),
        ("qwen2", "qwen2", "llama-bpe"),
        ("qwen2", "qwen2", "qwen35"),
        ("qwen3", "qwen3", "smollm"),
        ("qwen3moe", "qwen3_moe", "qwen35"),
        ("qwen35", "qwen3_5_text", "gpt-2"),
        ("qwen35moe", "qwen3_5_moe_text", "qwen2"),
        ("llama", "llama", "qwen2"),
    ],
)
def test_a_saved_tokenizer_gives_the_files_ids(path, tmp_path, architecture, model_type, pre):
    """The model's config decides which class `AutoTokenizer` builds."""
    metadata = pair_metadata(pre) | {"general.architecture": architecture}
    metadata["tokenizer.ggml.tokens"][-3] = "<|other|>"  # for Qwen's own `<|endoftext|>`
    original = load_gguf_tokenizer(Contents(metadata).write(path))
    texts = [*MORE_TEXTS, "x\u0301 e\u0301 1234<|endoftext|><|eot_id|>"]
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    original.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer(texts).input_ids == original(texts).input_ids
    assert tokenizer.special_tokens_map == original.special_tokens_map
    assert len(tokenizer) == len(metadata["tokenizer.ggml.tokens"])


def test_a_model_and_its_tokenizer_in_one_folder(path, tmp_path):
    contents = TinyModel(Recipe("qwen2", biases=("attn_q", "attn_k", "attn_v"))).contents
    contents.metadata["tokenizer.ggml.pre"] = "gpt-2"
    both = [load_gguf(contents.write(path)), load_gguf_tokenizer(path)]
    for name, order in {"a": both, "b": both[::-1]}.items():
        for each in order:
            each.save_pretrained(tmp_path / name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
        assert tokenizer.encode("12") == [TOKENS.index("12")]  # Qwen's own parts the digits.
