"""Packed sequences give what the stock model gives for each sequence on its own."""

import pytest
import torch
import transformers

from tests.models.small_models import DELTA_FAMILIES, assert_same, logits, stock_and_patched, tokens
from torch_cpuops import patch
from torch_cpuops.models import sequence_groups

LENGTHS = [6, 1, 14]
CU_SEQLENS = torch.tensor([0, 6, 7, 21], dtype=torch.int32)
PACKED = tokens(1, 21)


def one_by_one(stock):
    return torch.cat([logits(stock, sequence) for sequence in PACKED.split(LENGTHS, 1)], 1)


@pytest.mark.parametrize("family", DELTA_FAMILIES)
def test_boundaries_alone_keep_sequences_apart(family):
    stock, patched = stock_and_patched(family)
    assert_same(logits(patched, PACKED, cu_seq_lens_q=CU_SEQLENS), one_by_one(stock))


@pytest.mark.parametrize(
    ("family", "settings"),
    [  # many indexer heads, since tied scores may be broken either way
        ("qwen4_moe", {"indexer_budget": 8, "indexer_n_heads": 24}),
        ("glm5_next", {"index_topk": 8, "index_n_heads": 24}),
    ],
)
def test_sparse_attention_selects_within_each_sequence(family, settings):
    stock, patched = stock_and_patched(family, **settings)
    assert_same(logits(patched, PACKED, cu_seq_lens_q=CU_SEQLENS), one_by_one(stock))


@pytest.mark.parametrize(
    "extras",
    [
        {"return_flash_attn_kwargs": True},
        {"return_seq_idx": True},
        {"return_flash_attn_kwargs": True, "return_seq_idx": True},
    ],
)
@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_batches_of_the_flattening_collator(family, extras):
    stock, patched = stock_and_patched(family)
    examples = [{"input_ids": sequence[0].tolist()} for sequence in PACKED.split(LENGTHS, 1)]
    batch = transformers.DataCollatorWithFlattening(**extras)(examples)
    assert_same(logits(patched, **batch), one_by_one(stock))


def test_stock_refuses_what_the_patched_model_takes():
    stock, _ = stock_and_patched("qwen3_5")
    with pytest.raises(ValueError, match="packed sequences"):
        logits(stock, PACKED, cu_seq_lens_q=CU_SEQLENS, use_cache=False)


def test_empty_sequences_embeddings_and_a_mask_of_ones():
    stock, patched = stock_and_patched("qwen3_5")
    with torch.no_grad():
        actual = patched(
            inputs_embeds=patched.get_input_embeddings()(PACKED),
            attention_mask=torch.ones_like(PACKED),
            cu_seq_lens_q=torch.tensor([0, 0, 6, 6, 7, 21, 21]),
        )
    assert_same(actual.logits, one_by_one(stock))


def test_gradients_equal_the_sum_over_sequences():
    stock, patched = stock_and_patched("qwen3_5")
    patched(PACKED, cu_seq_lens_q=CU_SEQLENS).logits.sin().sum().div(21).backward()
    for sequence in PACKED.split(LENGTHS, 1):
        stock(sequence, use_cache=False).logits.sin().sum().div(21).backward()
    assert_same(*({n: p.grad for n, p in model.named_parameters()} for model in (patched, stock)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"use_cache": True}, "cannot share a cache"),
        ({"position_ids": torch.arange(21)[None]}, "position_ids must restart"),
        ({"attention_mask": (torch.arange(21) > 0)[None]}, "cannot be padded"),
        ({"cu_seq_lens_q": torch.tensor([0, 6, 20])}, "cu_seq"),
        ({"cu_seq_lens_q": torch.tensor([0, 30, 21])}, "cu_seq"),
        ({"cu_seq_lens_q": CU_SEQLENS[None]}, "cu_seq_lens_q must have shape"),
        ({"input_ids": tokens(2, 21)}, "cu_seq"),
    ],
)
def test_what_would_mix_sequences_is_refused(arguments, message):
    _, patched = stock_and_patched("qwen3_5")
    with pytest.raises(ValueError, match=message):
        logits(patched, **{"input_ids": PACKED, "cu_seq_lens_q": CU_SEQLENS} | arguments)


def test_calls_that_would_let_attention_cross_a_boundary_are_refused():
    partly, patched = stock_and_patched("qwen3_5")
    patch(partly.model.layers)
    packing = {"cu_seq_lens_q": CU_SEQLENS, "use_cache": False}
    with pytest.raises(ValueError, match="patch the whole model"):
        partly(PACKED, **packing)
    causal = torch.ones(1, 1, 21, 21, dtype=torch.bool).tril()
    with pytest.raises(ValueError, match="pass no attention_mask"):
        patched(PACKED, attention_mask=causal, **packing)


def test_a_direct_call_of_the_text_models_forward_keeps_sequences_apart():
    stock, patched = stock_and_patched("qwen3_5")
    hidden = patched.model.forward(PACKED, cu_seq_lens_q=CU_SEQLENS).last_hidden_state
    assert_same(patched.lm_head(hidden), one_by_one(stock))


@pytest.mark.slow
def test_seq_idx_compiles_whole():
    stock, patched = stock_and_patched("qwen3_5")
    seq_idx = torch.arange(3).repeat_interleave(torch.tensor(LENGTHS))[None]
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    assert_same(logits(compiled, PACKED, seq_idx=seq_idx), one_by_one(stock))


def attended_lengths(model):
    lengths = []
    layer = next(m for m in model.modules() if type(m).__name__.endswith("DecoderLayer"))
    layer.register_forward_pre_hook(lambda _, args: lengths.append(args[0].size(1)))
    return lengths


@pytest.mark.parametrize("family", DELTA_FAMILIES)
def test_a_long_row_runs_in_groups_of_whole_sequences(family, monkeypatch):
    monkeypatch.setattr(sequence_groups, "_MOST_TOKENS", 8)
    stock, patched = stock_and_patched(family)
    lengths = attended_lengths(patched)
    assert_same(logits(patched, PACKED, cu_seq_lens_q=CU_SEQLENS), one_by_one(stock))
    assert lengths == [7, 14]


def test_groups_give_the_outputs_and_gradients_of_one_row(monkeypatch):
    _, model = stock_and_patched("qwen3_5_moe")
    options = {"output_hidden_states": True, "output_router_logits": True, "labels": PACKED}
    bounds = torch.tensor([0, 0, 6, 7, 7, 21, 21])

    def run():
        out = model(PACKED, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, **options)
        return dict(out), torch.autograd.grad(out.loss, model.get_input_embeddings().weight)

    whole = run()
    monkeypatch.setattr(sequence_groups, "_MOST_TOKENS", 8)
    assert_same(run(), whole)


def test_many_short_sequences_need_no_mask_over_the_whole_row():
    _, model = stock_and_patched("qwen3_5")
    lengths, batch = attended_lengths(model), tokens(256, 16)
    packed = logits(model, batch.view(1, -1), cu_seq_lens_q=torch.arange(257) * 16)
    assert lengths == [1024] * 4
    assert_same(packed.view(256, 16, -1), logits(model, batch))
