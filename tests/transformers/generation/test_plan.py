"""`generate` runs in the native plan, and gives what the stock dense model gives."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.testing._internal.two_tensor import TwoTensor

import torch_cpuops as cpuops
from tests.gguf.tiny_models import Recipe
from tests.models.small_models import native_calls
from tests.support import threads
from torch_cpuops.runtime import advancing
from torch_cpuops.transformers import describe_plan, growing_cache

from .models import GREEDY, RECIPES, answer, assert_alike, fresh, pair, planned, prompt

each_architecture = pytest.mark.parametrize("name", RECIPES)
each_mixer = pytest.mark.parametrize("name", ["llama", "qwen35"])


def left_padded(lengths):
    inputs = prompt(max(lengths), len(lengths))
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return inputs, mask.long()


@each_architecture
def test_a_token_is_one_native_call(name, isa):
    model, dense = pair(name)
    with planned() as counts, native_calls() as ops:
        found = answer(model, prompt(37))
    assert (counts.calls, counts.layers) == (4, 8)
    assert ops["program"] == 4
    assert set(ops) <= {"program", "_argmax", "packed_embedding"}  # which a recording runs
    assert_alike(found, answer(dense, prompt(37)))


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(matrix_type="F16"),
        Recipe(matrix_type="BF16", rotation_block=256, grouped=False),
        Recipe(matrix_type="Q4_K"),
        Recipe("qwen3", ("Q8_0", "F32", "PQ2_0")),
    ],
    ids=["dense", "dense and tiled", "tiled", "mixed"],
)
def test_dense_and_reordered_matrices(recipe):
    model, dense = pair(recipe)
    with planned() as counts:
        found = answer(model, prompt(20))
    assert counts.layers == 8
    assert_alike(found, answer(dense, prompt(20)))


@each_architecture
def test_left_padding(name):
    (model, dense), (inputs, mask) = pair(name), left_padded([9, 1, 14])
    with planned() as counts:
        found = answer(model, inputs, attention_mask=mask)
    assert counts.layers == 8
    assert_alike(found, answer(dense, inputs, attention_mask=mask))


@each_mixer
def test_a_mask_with_holes_takes_the_ordinary_path(name):
    (model, dense), (inputs, mask) = pair(name), left_padded([9, 12])
    mask[1, 5] = 0
    with planned() as counts:
        found = answer(model, inputs, attention_mask=mask)
    assert counts.calls == 0
    assert_alike(found, answer(dense, inputs, attention_mask=mask))


@pytest.mark.parametrize("name", ["llama", "qwen35moe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bits_depend_on_no_threads_batch_or_cut(name, dtype, monkeypatch):
    model, (inputs, mask) = fresh(name, "int8").to(dtype), left_padded([300, 270])
    with threads(1):
        _, alone = answer(model, inputs[1:, 30:])
    with threads(5), planned() as counts:
        assert torch.equal(answer(model, inputs[1:, 30:])[1], alone)
    assert counts.waits > 0
    monkeypatch.setattr(advancing, "TOKENS_PER_STEP", 46)
    with planned() as counts:
        assert torch.equal(answer(model, inputs, attention_mask=mask)[1][1:], alone)
    assert counts.calls == 14 + 3


@each_mixer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_cache(name, dtype):
    model, dense = pair(name)
    cache, (tokens, expected) = growing_cache(model.config, dtype), answer(dense, prompt(20), 2)
    with planned() as counts:
        found = answer(model, prompt(20), 2, cache=cache)
    assert (counts.layers, cache.layers[1].keys.dtype) == (4, dtype)
    assert_alike(found, (tokens, expected), tolerance=4 * torch.finfo(dtype).eps)


@each_mixer
def test_beam_search(name):
    (model, dense), options = pair(name), {"num_beams": 3, "num_return_sequences": 2}
    with planned() as counts:
        found = answer(model, prompt(7, batch=2), 6, **options)
    assert counts.layers == 12
    assert_alike(found, answer(dense, prompt(7, batch=2), 6, **options))


@each_mixer
@pytest.mark.parametrize("helper", ["another model", "a like model", "prompt lookup"])
def test_assisted_decoding_rolls_back(name, helper):
    model, dense = pair(name)
    inputs, options = prompt(5).repeat(1, 3), {"prompt_lookup_num_tokens": 4}
    if helper != "prompt lookup":
        assistant = fresh(name if helper == "a like model" else "qwen35moe")
        assistant.model.norm.weight.data += torch.randn(256) / 2
        assistant.generation_config.update(
            num_assistant_tokens=4, assistant_confidence_threshold=0.0
        )
        options = {"assistant_model": assistant}
    with native_calls() as ops:
        found = answer(model, inputs, 16, **options)
    assert set(ops) <= {"program", "_argmax", "packed_embedding"}
    assert_alike(found, answer(dense, inputs, 16))


@each_mixer
@pytest.mark.parametrize("source", ["a forward pass", "generate", "nothing"])
def test_a_callers_cache_goes_on_and_stays_a_stock_one(name, source):
    (model, dense), inputs = pair(name), prompt(20)
    if source == "a forward pass":
        cache = model(inputs[:, :12]).cache
    elif source == "generate":
        options = {"max_new_tokens": 1, "return_dict_in_generate": True}
        cache = model.generate(inputs[:, :12], **GREEDY, **options).cache
    else:
        cache = transformers.DynamicCache(config=model.config if name == "qwen35" else None)
    held = [(layer.keys, layer.keys.clone()) for layer in cache.layers[1:] if source != "nothing"]
    with planned() as counts:
        tokens, logits = answer(model, inputs, cache=cache)
    assert counts.layers == 8
    assert_alike((tokens, logits), answer(dense, inputs))
    assert all(type(layer).__module__ == "transformers.cache_utils" for layer in cache.layers)
    assert all(torch.equal(*both) for both in held)
    with torch.no_grad():
        last, expected = dense(tokens[:, -1:], cache=cache).logits, dense(tokens).logits
    torch.testing.assert_close(last, expected[:, -1:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"use_cache": False}, 0),
        ({"cache_implementation": "static"}, 0),
        ({"output_hidden_states": True}, 0),
        ({"prefill_chunk_size": 4}, 12),
        ({"guidance_scale": 1.5}, 8),
        ({"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}, 8),
    ],
    ids=str,
)
def test_the_options_of_generate(options, layers):
    model, dense = fresh("qwen35"), pair("qwen35")[1]
    with planned() as counts:
        found = answer(model, prompt(9), **options)
    assert counts.layers == layers
    assert_alike(found, answer(dense, prompt(9), **options))
    assert not describe_plan(model).left


def test_a_callers_positions():
    (model, dense), positions = pair("qwen35"), 3 * torch.arange(9)[None]
    with planned() as counts:
        found = answer(model, prompt(9), position_ids=positions)
    assert counts.layers == 8
    assert_alike(found, answer(dense, prompt(9), position_ids=positions))


def test_embeddings_as_the_prompt():
    model, dense = pair("qwen35")
    embeds = dense.model.embed_tokens(prompt(9))
    with planned() as counts:
        found = answer(model, None, inputs_embeds=embeds)
    assert counts.layers == 8
    assert_alike(found, answer(dense, None, inputs_embeds=embeds))


@each_architecture
def test_a_quantized_model_is_planned(name):
    model = copy.deepcopy(pair(name)[1])
    cpuops.quantize(model, "Q8_0", skip=["lm_head"])
    with planned() as counts:
        tokens, logits = answer(model, prompt(20))
    assert counts.layers == 8
    with torch.no_grad():
        expected = model(tokens[:, :-1]).logits[:, -4:]
    assert (logits - expected).norm(dim=-1).median() < 0.05 * expected.norm(dim=-1).median()


def test_threads_share_a_model():
    model, prompts = pair("qwen35moe")[0], [prompt(9, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda inputs: answer(model, inputs, 8)[1], prompts))
    assert all(map(torch.equal, found, (answer(model, inputs, 8)[1] for inputs in prompts)))


def test_a_copy_has_a_plan_of_its_own():
    model = pair("qwen35")[0]
    expected = answer(model, prompt(9))[1]
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        clone.model.norm.weight.data.fill_(-1)
        with planned() as counts:
            assert not answer(clone, prompt(9))[1].any()
        assert counts.layers == 8
    assert torch.equal(answer(model, prompt(9))[1], expected)


def test_generate_holds_its_model_as_a_method_does_and_no_longer():
    expected = pair("qwen35")[0].generate(prompt(9), max_new_tokens=3, **GREEDY)
    model = fresh("qwen35")
    model.generate(prompt(9), max_new_tokens=1)
    generate, matrix = model.generate, weakref.ref(model.lm_head.packed_data)
    gc.disable()
    try:
        del model
        assert torch.equal(generate(prompt(9), max_new_tokens=3, **GREEDY), expected)
        del generate
        assert matrix() is None
    finally:
        gc.enable()


def test_a_cache_of_another_shape_is_refused():
    model = pair("llama")[0]
    cache = model.generate(prompt(5, 2), max_new_tokens=1, return_dict_in_generate=True).cache
    with pytest.raises(ValueError, match="the cache has 2 rows, the input 1"):
        model.generate(prompt(9), max_new_tokens=1, cache=cache)
    assert cache.get_seq_length() == 5


def test_a_cache_without_memory_is_refused():
    model = pair("qwen35")[0]
    cache = model.generate(prompt(5), max_new_tokens=1, return_dict_in_generate=True).cache
    states = cache.layers[0].recurrent_states
    states[0] = TwoTensor(states[0], states[0].clone())
    with pytest.raises((TypeError, RuntimeError), match=r"without memory|data pointer"):
        model.generate(prompt(9), max_new_tokens=1, cache=cache)
