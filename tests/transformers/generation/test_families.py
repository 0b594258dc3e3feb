"""Each family runs whole in the plan, and gives the stock model's logits past its window."""

import copy

import peft
import pytest
import torch

import torch_cpuops as cpuops
from tests.support import assert_same_bits, threads
from torch_cpuops.runtime import advancing
from torch_cpuops.transformers import describe_plan, growing_cache

from .families import FAMILIES, WINDOW, family_pair, packed_pair, stock_model
from .models import answer, assert_alike, planned, prompt

each_family = pytest.mark.parametrize("name", FAMILIES)
MASK = (torch.arange(2 * WINDOW) >= torch.tensor([[0], [WINDOW + 1]])).long()


def assert_planned_as_stock(model, stock, calls=WINDOW + 2):
    inputs = prompt(2 * WINDOW, batch=2)
    with planned() as counts:
        found = answer(model, inputs, WINDOW + 2, attention_mask=MASK)
    assert counts.calls == calls
    assert_alike(found, answer(stock, inputs, WINDOW + 2, attention_mask=MASK))


@each_family
def test_a_step_is_one_native_call(name):
    model, stock = family_pair(name)
    assert not describe_plan(model).left
    assert_planned_as_stock(model, stock)


@each_family
def test_a_second_turn_has_the_bits_of_any_batch_threads_and_cut(name, monkeypatch):
    model = family_pair(name)[0]
    prefixes = cpuops.PrefixCache(model)
    second = torch.cat([answer(prefixes, prompt(20))[0], prompt(5, seed=1)], dim=1)
    with threads(1):
        _, warm = answer(prefixes, second)
    assert prefixes.reused == 23
    monkeypatch.setattr(advancing, "TOKENS_PER_STEP", 10)
    batch = torch.cat([torch.cat([prompt(3), second], dim=1), prompt(32, seed=2)])
    mask = (torch.arange(32) >= torch.tensor([[3], [0]])).long()
    with threads(3):
        assert_same_bits(answer(model, batch, attention_mask=mask)[1][:1], warm)


def with_lora(model, **options):
    torch.manual_seed(0)
    is_linear = lambda layer: isinstance(layer, torch.nn.Linear) or hasattr(layer, "nf")  # noqa: E731
    names = [name for name, each in model.named_modules() if is_linear(each) and "head" not in name]
    options = {"target_modules": names, "r": 4, "lora_alpha": 6, "lora_dropout": 0.1} | options
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options)).eval()
    for name, weight in sorted(adapted.named_parameters()):
        if "lora_" in name and "magnitude" not in name:
            weight.data = torch.randn(weight.shape, generator=torch.manual_seed(len(name))) / 8
    return adapted


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["llama", "qwen3_next", "gemma4, shared keys", "phi3", "gpt2"])
def test_with_lora_and_with_it_switched_off(name):
    model, stock = map(with_lora, family_pair(name))
    assert_planned_as_stock(model, stock)
    with model.disable_adapter():
        assert_planned_as_stock(model, family_pair(name)[1])
    assert_planned_as_stock(model, stock)


@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "qwen3_5 for images"])
def test_a_hook_costs_one_layer_its_program(name):
    model, stock = map(copy.deepcopy, family_pair(name))
    for each in (model, stock):
        each.get_decoder().layers[1].mlp.register_forward_pre_hook(lambda _, x: 2 * x[0])
    (left,) = describe_plan(model).left
    assert left.name.endswith("layers.1") and "a hook" in left.detail
    assert_planned_as_stock(model, stock)


def test_layers_that_share_keys_leave_the_plan_together():
    model, stock = map(copy.deepcopy, family_pair("gemma4, shared keys"))
    for each in (model, stock):
        each.model.layers[3].register_forward_hook(lambda _, __, out: 2 * out)
    assert sum("shares values" in entry.detail for entry in describe_plan(model).left) == 3
    assert_planned_as_stock(model, stock, calls=0)


@pytest.mark.parametrize(
    ("kind", "settings", "reason", "calls"),
    [
        ("apertus", {}, "no step computes what its where does here", 0),
        ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}, "more than the positions", 16),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "cache", 8),
    ],
)
def test_what_is_not_matched_runs_as_modules(kind, settings, reason, calls):
    model, stock = packed_pair(stock_model(kind, settings))
    assert all(reason in entry.detail for entry in describe_plan(model).left)
    assert_planned_as_stock(model, stock, calls)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
        | {"original_max_position_embeddings": 16, "factor": 2.0},
    ],
    ids=["dynamic", "longrope"],
)
def test_angles_that_depend_on_the_length_are_reused_only_before_they_change(rope):
    settings = {"max_position_embeddings": 16, "rope_parameters": rope | {"rope_theta": 100.0}}
    model, stock = packed_pair(stock_model("llama", settings))
    assert_planned_as_stock(model, stock)
    prefixes = cpuops.PrefixCache(model)
    for length, reused in [(8, 0), (10, 8), (15, 10), (20, 0), (22, 0)]:
        assert_alike(answer(prefixes, prompt(length)), answer(stock, prompt(length)))
        assert prefixes.reused == reused


def test_a_learned_table_of_positions_serves_to_its_end():
    model, stock = family_pair("gpt2")
    assert_alike(answer(model, prompt(44), 4), answer(stock, prompt(44), 4))
    with pytest.raises(IndexError):
        answer(model, prompt(44), 9)


def test_a_write_to_one_row_of_a_dense_table_of_positions_empties_the_prefixes():
    model = copy.deepcopy(family_pair("gpt2")[1])
    cpuops.quantize(model, "Q8_0", skip=["*wpe"])
    prefixes = cpuops.PrefixCache(model)
    answer(prefixes, prompt(20))
    model.transformer.wpe.weight.data[9] *= 2
    assert_same_bits(answer(prefixes, prompt(20)), answer(model, prompt(20)))
    assert prefixes.reused == 0


@pytest.mark.parametrize(("name", "token"), [("gemma3 for images", 256), ("gemma4 for images", 7)])
def test_an_images_placeholder_takes_the_row_that_the_model_gives_it(name, token):
    (model, stock), inputs = family_pair(name), prompt(9).index_fill(1, torch.tensor(4), token)
    with planned() as counts:
        assert_alike(answer(model, inputs), answer(stock, inputs))
    assert counts.calls == 4


@pytest.mark.parametrize("implementation", ["hybrid", "dynamic"])
def test_the_prefix_cache_serves_a_configuration_that_names_a_dynamic_cache(implementation):
    prefixes = cpuops.PrefixCache(copy.deepcopy(family_pair("gemma3")[0]))
    prefixes.model.generation_config.cache_implementation = implementation
    answer(prefixes, answer(prefixes, prompt(20))[0])
    assert prefixes.reused == 23


def test_a_window_lets_go_of_a_long_prompt():
    model = family_pair("mistral")[0]
    answer(model, prompt(300), 2, cache=(cache := growing_cache(model.config)))
    assert all(room.size(2) <= WINDOW + 16 for layer in cache.layers for room in layer.rooms)


def test_a_model_without_its_first_layer():
    model, stock = map(copy.deepcopy, family_pair("llama"))
    del model.model.layers[0], stock.model.layers[0]
    assert_alike(answer(cpuops.PrefixCache(model), prompt(9)), answer(stock, prompt(9)))


@pytest.mark.parametrize("name", ["gpt_oss", "mixtral"])
def test_dense_experts_are_named_and_their_state_dict_loads_into_packed_ones(name):
    model, stock = copy.deepcopy(family_pair(name)[0]), copy.deepcopy(family_pair(name)[1])
    for key, weight in stock.named_parameters():
        weight.data = weight.flip(0) if "experts" in key else weight.data
    stored = copy.deepcopy(stock)
    cpuops.quantize(stored, "Q8_0", skip=["*experts"], activations="float")
    assert {entry.detail for entry in describe_plan(stored).left} == {"its experts are not packed"}
    model.load_state_dict(stored.state_dict())
    assert_planned_as_stock(model, stock)
