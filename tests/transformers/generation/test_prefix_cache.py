"""A prefix cache computes only what is new, and gives a cold run's very logits."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers

import torch_cpuops as cpuops
from tests.support import assert_same_bits
from torch_cpuops.graph import Program
from torch_cpuops.transformers import growing_cache

from .families import family_pair
from .models import GREEDY, RECIPES, answer, assert_alike, fresh, pair, planned, prompt
from .test_peft import with_lora

each_mixer = pytest.mark.parametrize("name", ["llama", "qwen35"])


def joined(*parts):
    return torch.cat(parts, dim=1)


def assert_as_cold(prefixes, inputs):
    """Returns the prompt with its answer."""
    cache = growing_cache(prefixes.model.config, prefixes.dtype)
    found, expected = answer(prefixes, inputs), answer(prefixes.model, inputs, cache=cache)
    assert all(map(torch.equal, found, expected))
    return found[0]


@pytest.mark.parametrize("name", RECIPES)
def test_a_second_turn_starts_after_the_first_answer(name):
    prefixes = cpuops.PrefixCache(pair(name, "int8")[0])
    first = assert_as_cold(prefixes, prompt(300))
    assert prefixes.reused == 0
    assert_as_cold(prefixes, joined(first, prompt(30, seed=1)))
    assert prefixes.reused == 303


@each_mixer
def test_what_is_reused_is_not_computed(name, monkeypatch):
    prefixes, counts, run = cpuops.PrefixCache(pair(name)[0]), [], Program.run
    first = prefixes.generate(prompt(300), max_new_tokens=4, **GREEDY)
    monkeypatch.setattr(Program, "run", lambda *args: counts.append(len(args[1])) or run(*args))
    prefixes.generate(input_ids=joined(first, prompt(30)), max_new_tokens=1, **GREEDY)
    assert sum(counts) == 2 + 31  # The check of the weights takes two.


@each_mixer
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_a_rewritten_answer_an_edit_and_a_repeat(name, dtype):
    prefixes = cpuops.PrefixCache(pair(name, "int8")[0], dtype=dtype)
    first, is_hybrid = prompt(200), name == "qwen35"
    assert_as_cold(prefixes, first)
    second = joined(first[:, :-3], prompt(90, seed=1))
    assert_as_cold(prefixes, second)
    assert prefixes.reused == (184 if is_hybrid else 197)
    assert_as_cold(prefixes, joined(second[:, :230], prompt(20, seed=2)))
    assert prefixes.reused == (184 if is_hybrid else 230)
    assert_as_cold(prefixes, second)
    assert prefixes.reused == (271 if is_hybrid else 286)


def test_conversations_share_a_system_prompt():
    prefixes, reused = cpuops.PrefixCache(pair("qwen35", "int8")[0]), []
    for seed in (1, 2, 3):
        assert_as_cold(prefixes, joined(prompt(100), prompt(40, seed=seed)))
        reused.append(prefixes.reused)
    assert reused == [0, 0, 100]


@each_mixer
@pytest.mark.parametrize("max_bytes", [0, 10_000, 900_000, 1 << 30])
def test_random_conversations_in_turn_within_the_bound(name, max_bytes):
    prefixes, choose = cpuops.PrefixCache(pair(name, "int8")[0], max_bytes), random.Random(0)
    chats, reused = [prompt(30, seed=seed) for seed in range(3)], 0
    for seed in range(3, 33):
        index = choose.randrange(3)
        kept = max(chats[index].size(1) - choose.choice([0, 0, 2, 7, 40]), 1)
        inputs = joined(chats[index][:, :kept], prompt(choose.choice([0, 1, 25]), seed=seed))
        chats[index] = assert_as_cold(prefixes, inputs)
        reused += prefixes.reused
        assert prefixes.nbytes <= max_bytes
    assert (reused > 0) == (max_bytes > 10_000)
    prefixes.clear()
    assert prefixes.nbytes == 0


@each_mixer
def test_an_interrupted_turn_keeps_its_prompt(name):
    def interrupt(tokens):
        if tokens.dim() == 1:
            raise KeyboardInterrupt

    prefixes = cpuops.PrefixCache(pair(name, "int8")[0])
    with pytest.raises(KeyboardInterrupt):
        answer(prefixes, prompt(100), streamer=SimpleNamespace(put=interrupt))
    assert_as_cold(prefixes, prompt(120))
    assert prefixes.reused == (84 if name == "qwen35" else 100)


def swap_rows(model):
    table = model.model.embed_tokens
    table.load_state_dict(
        table.state_dict()
        | {"blocks": table.blocks[[0, 1, *range(table.num_embeddings - 1, 1, -1)]]}
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].input_layernorm.weight.data.add_(1),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.5),
        lambda model: model.model.layers[0].register_forward_hook(lambda _, __, out: out + 1),
        lambda model: model.bfloat16(),
        swap_rows,
    ],
)
def test_a_changed_model_starts_afresh(change):
    prefixes = cpuops.PrefixCache(fresh("llama"))
    assert_as_cold(prefixes, prompt(40))
    change(prefixes.model)
    assert_as_cold(prefixes, prompt(50))
    assert prefixes.reused == 0


@each_mixer
def test_inference_mode_and_a_returned_cache_harm_no_later_turn(name):
    prefixes = cpuops.PrefixCache(pair(name, "int8")[0])
    with torch.inference_mode():
        out = prefixes.generate(
            prompt(40), max_new_tokens=3, return_dict_in_generate=True, **GREEDY
        )
        out.cache.layers[1].keys.zero_()
    assert_as_cold(prefixes, joined(out.sequences, prompt(5)))
    assert prefixes.reused == 42


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_other_ways_to_generate_run_unshared(options):
    model, dense = pair("qwen35")
    prefixes = cpuops.PrefixCache(model)
    with planned() as counts:
        assert_alike(answer(prefixes, prompt(30), **options), answer(dense, prompt(30), **options))
    assert counts.calls > 0
    assert prefixes.nbytes == 0


def test_the_models_own_settings_count_beside_a_passed_configuration():
    prefixes = cpuops.PrefixCache(fresh("qwen35"))
    prefixes.model.generation_config.num_beams = 2
    arguments = prompt(30), transformers.GenerationConfig(max_new_tokens=3)
    assert torch.equal(prefixes.generate(*arguments), prefixes.model.generate(*arguments))
    assert prefixes.nbytes == 0


def test_pad_tokens_without_a_mask_are_padding():
    model, inputs = pair("llama")[0], joined(torch.zeros(1, 5, dtype=torch.long), prompt(9))
    assert all(map(torch.equal, answer(cpuops.PrefixCache(model), inputs), answer(model, inputs)))


def test_a_wrapper_of_generate_is_called():
    model = fresh("llama")
    model.generate = lambda *_, **__: "wrapped"
    assert cpuops.PrefixCache(model).generate(prompt(5)) == "wrapped"


@each_mixer
def test_a_short_question_does_not_displace_another(name):
    prefixes = cpuops.PrefixCache(pair(name, "int8")[0])
    first, other = (joined(prompt(30), prompt(10, seed=seed)) for seed in (1, 2))
    answered, _ = answer(prefixes, first, 40)
    assert_as_cold(prefixes, other)
    assert_as_cold(prefixes, joined(answered, prompt(5)))
    assert prefixes.reused == 79


def test_a_model_without_a_plan_generates_as_ever():
    dense = pair("qwen35")[1]
    prefixes = cpuops.PrefixCache(dense)
    assert all(map(torch.equal, answer(prefixes, prompt(30)), answer(dense, prompt(30))))


def test_bad_arguments():
    model = pair("llama")[0]
    with pytest.raises(ValueError, match="max_bytes must be an integer of at least 0, got -1"):
        cpuops.PrefixCache(model, -1)
    with pytest.raises(TypeError, match=r"dtype must be torch\.float32.*got torch\.int8"):
        cpuops.PrefixCache(model, dtype=torch.int8)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        cpuops.PrefixCache("model.gguf")


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_write_to_one_embedding_row_empties_it(is_packed):
    model, tokens = copy.deepcopy(pair("qwen2")[1]), prompt(20)
    cpuops.quantize(model, skip=[] if is_packed else ["*embed_tokens"])
    prefixes = cpuops.PrefixCache(model)
    for _ in range(2):
        answer(prefixes, tokens, 1)
    assert prefixes.reused == 19
    model.model.embed_tokens.weight.data[tokens[0, 3]] *= 2
    assert_same_bits(answer(prefixes, tokens, 1), answer(model, tokens, 1))
    assert prefixes.reused == 0


def test_a_row_whose_elements_change_places_empties_it():
    model, tokens = copy.deepcopy(pair("qwen2")[1]), prompt(20)
    cpuops.quantize(model, skip=["*embed_tokens"])
    prefixes, row = cpuops.PrefixCache(model), model.model.embed_tokens.weight.data[tokens[0, 3]]
    answer(prefixes, tokens, 1)
    row.copy_(row.flip(0))
    assert_as_cold(prefixes, tokens)
    assert prefixes.reused == 0


@pytest.mark.parametrize("targets", ["all-linear", ["embed_tokens"]], ids=str)
def test_with_lora_and_without(targets):
    prefixes = cpuops.PrefixCache(model := with_lora(fresh("qwen2"), targets))
    first = assert_as_cold(prefixes, prompt(30))
    assert_as_cold(prefixes, first)
    assert prefixes.reused == 33
    with model.disable_adapter():
        assert not torch.equal(assert_as_cold(prefixes, prompt(30)), first)
        assert prefixes.reused == 0
    assert torch.equal(assert_as_cold(prefixes, prompt(30)), first)
    assert prefixes.reused == 0


@pytest.mark.parametrize("event", ["clear", "write"])
def test_a_turn_is_not_kept_after_another_threads(event):
    def meanwhile(_, scores):
        with ThreadPoolExecutor(1) as other:
            other.submit(events[event]).result()
        return scores

    prefixes = cpuops.PrefixCache(fresh("llama"))
    weight = prefixes.model.model.layers[0].input_layernorm.weight
    events = {"clear": prefixes.clear, "write": lambda: weight.detach().mul_(2)}
    answer(prefixes, prompt(30), 2, logits_processor=[meanwhile])
    assert prefixes.nbytes == 0
    assert_as_cold(prefixes, prompt(40))


@pytest.mark.parametrize("name", ["mistral", "gemma4, shared keys"])
def test_past_a_window(name):
    prefixes = cpuops.PrefixCache(family_pair(name)[0])
    first = assert_as_cold(prefixes, prompt(34))
    assert_as_cold(prefixes, joined(first, prompt(3, seed=1)))
    assert prefixes.reused == 37
    assert_as_cold(prefixes, joined(first[:, :30], prompt(3, seed=2)))
    assert prefixes.reused == 18


def test_an_earlier_image_shifts_no_position():
    prefixes = cpuops.PrefixCache(copy.deepcopy(family_pair("qwen3_5 for images")[0]))
    first = assert_as_cold(prefixes, prompt(30))
    prefixes.model.model.rope_deltas = torch.tensor([[-7]])
    assert_as_cold(prefixes, first)
    assert prefixes.reused == 33
