"""A loaded model behaves as an ordinary transformers model does."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from torch_cpuops import PQ2Embedding, PQ2Linear
from torch_cpuops.gguf import load_gguf
from torch_cpuops.transformers import unpatch

from .tiny_models import PROMPT, Recipe, TinyModel

RECIPES = {
    "qwen3": Recipe("qwen3", yarn=True, tied=True),
    "qwen35": Recipe(rotation_block=128, tied=True, grouped=False),
}
BATCH = torch.cat([PROMPT, PROMPT.flip(1)])
LEFT_PADDING = torch.tensor([[1] * 16, [0] * 5 + [1] * 11])


@pytest.fixture(scope="module", params=RECIPES)
def pair(request, tmp_path_factory):
    """A loaded model and the stock dense one that it should equal."""
    tiny = TinyModel(RECIPES[request.param])
    path = tiny.contents.write(tmp_path_factory.mktemp("usage") / "model.gguf")
    return load_gguf(path, activations="float"), tiny.dense()


def assert_generates_alike(model, dense, tokens=PROMPT, **options):
    options |= {"max_new_tokens": 6, "eos_token_id": None, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    found, expected = (each.generate(tokens, **options) for each in (model, dense))
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)


def halve_by_hook(module):
    module.register_forward_hook(lambda module, inputs, output: output / 2)


def halve_by_override(module):
    forward = module.forward
    module.forward = lambda *inputs: forward(*inputs) / 2


def is_tied(model):
    return model.lm_head.packed.data.data_ptr() == model.model.embed_tokens.packed.data.data_ptr()


def test_weights_stay_packed_and_the_head_is_tied(pair):
    model, _ = pair
    assert isinstance(model.get_input_embeddings(), PQ2Embedding)
    assert isinstance(model.get_output_embeddings(), PQ2Linear)
    assert (
        max(p.numel() for p in model.parameters() if type(p) is torch.nn.Parameter) < 256 * 128 / 4
    )
    assert not any(module.training for module in model.modules())
    model.tie_weights()
    assert is_tied(model)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tokens": BATCH},
        {"tokens": PROMPT[:, :1]},
        {"tokens": BATCH, "attention_mask": LEFT_PADDING},
        {"num_beams": 3},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"tokens": PROMPT.repeat(1, 2), "prompt_lookup_num_tokens": 3},
    ],
    ids=lambda options: "-".join(options) or "greedy",
)
def test_generation(pair, options):
    assert_generates_alike(*pair, **options)


@torch.no_grad()
def test_continues_from_a_cache(pair):
    model, dense = pair
    cache, pieces = None, []
    for piece in PROMPT.split([2, 1, 9, 1, 3], dim=1):
        output = model(piece, cache=cache, use_cache=True)
        cache = output.cache
        pieces.append(output.logits)
    torch.testing.assert_close(torch.cat(pieces, 1), dense(PROMPT).logits, atol=1e-4, rtol=1e-4)


def test_hidden_states_and_eager_attention_weights(pair):
    results = []
    for model in map(copy.deepcopy, pair):
        model.set_attn_implementation("eager")
        with torch.no_grad():
            output = model(PROMPT, output_hidden_states=True, output_attentions=True)
        results.append((output.hidden_states, output.attentions))
    assert results[0][1]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_gradients(pair):
    gradients = []
    for model in pair:
        norm = model.model.layers[0].input_layernorm.weight
        gradients += torch.autograd.grad(model(PROMPT, labels=PROMPT).loss, norm)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "part", ["v_proj", "up_proj", "in_proj_z", "in_proj_a", "in_proj_b", "q_norm", "attn.norm"]
)
@pytest.mark.parametrize("change", [halve_by_hook, halve_by_override])
def test_changes_to_a_part_take_effect(pair, part, change):
    model, dense = map(copy.deepcopy, pair)
    for each in (model, dense):
        for name, module in each.named_modules():
            if name.endswith(part):
                change(module)
    assert_generates_alike(model, dense)


def test_copies_and_unpatch(pair):
    model, dense = pair
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_tied(clone)
        assert_generates_alike(clone, dense)
    unpatch(clone)
    assert not any("forward" in vars(module) for module in clone.modules())
    assert_generates_alike(clone, dense)


def test_change_of_dtype(pair):
    model, dense = pair
    half = copy.deepcopy(model).to(torch.bfloat16)
    with torch.no_grad():
        logits, expected = half(PROMPT).logits, dense(PROMPT).logits
    assert logits.dtype == torch.bfloat16 and is_tied(half)
    assert (logits - expected).norm() < 0.05 * expected.norm()


def test_saved_weights_load_again(pair, tmp_path):
    model, dense = pair
    model.save_pretrained(tmp_path)
    blank = copy.deepcopy(model)
    blank.lm_head.packed.data.zero_()
    blank.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_generates_alike(blank, dense)


@torch.no_grad()
def test_generation_stops_at_the_files_end_token(path, contents):
    first = int(load_gguf(contents.write(path))(PROMPT).logits[0, -1].argmax())
    contents.metadata["tokenizer.ggml.eos_token_id"] = first
    answer = load_gguf(contents.write(path)).generate(PROMPT, max_new_tokens=5)
    assert answer[0, PROMPT.shape[1] :].tolist() == [first]


@torch.no_grad()
def test_a_decode_step_runs_the_fused_kernels(path, contents):
    model = load_gguf(contents.write(path))
    cache = model(PROMPT).cache
    with torch.profiler.profile() as profile:
        model(PROMPT[:, :1], cache=cache)
    calls = Counter(event.name.removeprefix("cpuops::") for event in profile.events())
    assert calls["packed_mlp"] == 2
    assert calls["gated_delta_rule_update"] == calls["decode_attention"] == 1
