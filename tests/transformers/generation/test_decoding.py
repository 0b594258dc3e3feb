"""Greedy and sampled decoding behind `generate`, against transformers' own loop."""

import copy
from types import SimpleNamespace

import peft
import pytest
import tokenizers
import torch
import transformers

import torch_cpuops as cpuops
from torch_cpuops.transformers.generation.decoding import with_our_sampler

from .families import packed_pair, stock_model
from .models import GREEDY, answer, assert_alike, fresh, pair, planned, prompt


@pytest.mark.parametrize("kind", ["plain", "ties", "few finite"])
@pytest.mark.parametrize(("later", "least"), [((), 1), ((0.8,), 1), ((0.9, 0.1), 1), ((0.1, 1), 3)])
def test_filters_on_the_best_tokens_give_the_same_scores(kind, later, least):
    scores = 2 * torch.randn(2, 50_257)
    if kind == "ties":
        scores[0, 100:400] = scores[0].topk(10).values[-1]
    if kind == "few finite":
        scores[1, 5:] = -torch.inf
    kinds = transformers.TopKLogitsWarper, transformers.TopPLogitsWarper
    pairs = zip((*kinds, transformers.MinPLogitsWarper), (20, *later), strict=False)
    stock = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(0.7)])
    stock += [warper(value, min_tokens_to_keep=least) for warper, value in pairs]
    expected = stock(None, scores)
    (ours,) = with_our_sampler(stock)
    found = ours(None, scores)
    if kind == "ties" and later:  # Which of the equals top-p keeps is up to the sort.
        found, expected = found.sort().values, expected.sort().values
    assert torch.equal(found, expected)


@pytest.mark.parametrize("later", [{}, {"typical_p": 0.7}], ids=str)
def test_generate_samples_from_the_stock_distribution_and_sorts_only_the_best(later):
    options = GREEDY | {"do_sample": True, "top_k": 8, "top_p": 0.9, "temperature": 2.0} | later
    options |= {"max_new_tokens": 1, "return_dict_in_generate": True}
    (model, dense), inputs = pair("qwen2"), torch.tensor([[7], [9]])
    expected = dense.generate(inputs, output_scores=True, **options).scores[0].softmax(1)
    model.generate(inputs, **options)  # which builds the plan
    with torch.profiler.profile(record_shapes=True) as profile:
        draws = model.generate(inputs, num_return_sequences=1500, **options).sequences[:, 1]
    shapes = {e.name: e.input_shapes[0] for e in profile.events() if e.input_shapes}
    assert later or "aten::sort" not in shapes
    assert shapes["aten::multinomial"][1] == 9
    shares = (
        torch.stack([row.bincount(minlength=expected.size(1)) for row in draws.view(2, -1)]) / 1500
    )
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.04, rtol=0)


def test_without_top_k_a_seed_gives_the_stock_text():
    options, found = GREEDY | {"do_sample": True, "top_k": 0, "top_p": 0.8}, []
    for model in pair("qwen2"):
        torch.manual_seed(1)
        found.append(model.generate(prompt(5), max_new_tokens=12, **options))
    assert torch.equal(*found)


def test_asking_for_the_scores_changes_no_text():
    options = GREEDY | {"do_sample": True, "top_k": 9, "top_p": 0.9, "max_new_tokens": 12}
    model, found = pair("qwen2")[0], []
    for shows_scores in (False, True):
        torch.manual_seed(1)
        out = model.generate(
            prompt(5), output_scores=shows_scores, return_dict_in_generate=True, **options
        )
        found.append(out.sequences)
    assert torch.equal(*found)
    assert len(out.scores) == 12 and out.scores[0].isfinite().sum() <= 9


@pytest.mark.parametrize("pad", [None, 3])
def test_rows_end_one_by_one_and_are_streamed(pad):
    def run(model):
        heard = []
        streamer = SimpleNamespace(put=lambda x: heard.append(x.tolist()), end=heard.reverse)
        options = {"eos_token_id": ends, "pad_token_id": pad, "streamer": streamer}
        return answer(model, inputs, 12, **options), heard

    (model, dense), inputs = pair("qwen35"), prompt(6, batch=2)
    free = answer(dense, inputs, 12)[0]
    ends = [int(free[0, 8]), int(free[1, 11])]
    (found, heard), (expected, stock_heard) = run(model), run(dense)
    assert_alike(found, expected)
    assert heard == stock_heard and found[0].size(1) <= 12


def test_stop_strings_beside_a_callers_criterion(monkeypatch):
    monkeypatch.setattr(transformers.generation.utils, "StopCheck", None)  # of the stock loop
    (model, _), seen = pair("qwen2"), []
    words = {f"<{i}>": i for i in range(model.config.vocab_size)} | {"abcdef": 9999}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    free = answer(model, prompt(5), 6)[0]
    options = {"tokenizer": tokenizer, "stop_strings": f"<{free[0, 7]}>"}
    criteria = [lambda tokens, _: seen.append(tokens.size(1)) or False]
    found = answer(model, prompt(5), 6, stopping_criteria=criteria, **options)[0]
    length = free[0].tolist().index(free[0, 7], 5) + 1
    assert torch.equal(found, free[:, :length]) and seen[-1] == length


def test_a_stock_criterion_that_a_library_has_replaced_is_asked_at_each_step(monkeypatch):
    monkeypatch.setattr(transformers.MaxLengthCriteria, "__call__", lambda _, x, __: x.size(1) > 6)
    assert answer(pair("qwen2")[0], prompt(5), 6)[0].size(1) == 7


def test_end_tokens_that_change_during_the_call():
    model, inputs = pair("qwen2")[0], prompt(5)
    ends = transformers.EosTokenCriteria([-1])

    def end_at_the_third(tokens, scores):
        if tokens.size(1) == 7:
            ends.eos_token_id = scores.argmax(1)
        return scores

    options = {"stopping_criteria": [ends], "logits_processor": [end_at_the_third]}
    assert answer(model, inputs, 6, **options)[0].size(1) == 8


def test_a_streamer_that_writes_to_its_tokens_changes_no_text():
    model, inputs = pair("qwen2")[0], prompt(5)
    streamer = SimpleNamespace(put=lambda x: x.dim() == 1 and x.zero_(), end=lambda: None)
    assert torch.equal(answer(model, inputs, 6, streamer=streamer)[0], answer(model, inputs, 6)[0])


def test_only_the_new_tokens_with_a_mask_of_all():
    (model, dense), inputs = pair("qwen35"), prompt(12)
    cache = model(inputs[:, :8]).cache
    with planned() as counts:
        found = answer(model, inputs[:, 8:], cache=cache, attention_mask=torch.ones(1, 12).long())
    assert counts.calls == 4
    tokens, logits = answer(dense, inputs)
    assert_alike(found, (tokens[:, 8:], logits))


def test_phi3_resets_its_cache_past_its_original_length():
    model, stock = packed_pair(stock_model("phi3", {"original_max_position_embeddings": 8}))
    with planned() as counts:
        found = answer(model, prompt(6), 7)
    assert counts.calls == 6  # all but the step that has no cache
    assert_alike(found, answer(stock, prompt(6), 7))


@pytest.mark.parametrize("name", ["generate", "_sample", "_update_model_kwargs_for_generation"])
def test_a_method_that_a_library_has_replaced_is_called(name, monkeypatch):
    def replaced(self, *args, **kwargs):
        assert "custom_generate" not in kwargs
        calls.append(name)
        return stock(self, *args, **kwargs)

    (model, dense), calls, stock = pair("qwen2"), [], getattr(transformers.GenerationMixin, name)
    expected = answer(dense, prompt(7))
    monkeypatch.setattr(type(model), name, replaced)
    with planned() as counts:
        assert_alike(answer(model, prompt(7)), expected)
    assert calls and counts.calls == 4


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_pefts_learned_prompts(kind):
    def generated(model, wrap=lambda model: model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
        inputs = {"input_ids": prompt(7), "attention_mask": torch.ones(1, 7).long()}
        return answer(wrap(model.eval()), None, **inputs)

    with planned() as counts:
        found = generated(fresh("qwen2"), cpuops.PrefixCache)
    assert counts.calls >= 3
    assert_alike(found, generated(copy.deepcopy(pair("qwen2")[1])))
