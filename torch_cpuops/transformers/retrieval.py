"""Runs an embedding model or a reranker on texts, with the pooling that its config names."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._core.text import quoted

_BATCH_TOKENS = 1 << 12
_CHARACTERS_PER_TOKEN = 100  # Tokenizing takes some 300 bytes for each character.

Inputs = dict[str, list[int]]  # one text's ids, and perhaps their types

# From hidden states and a mask, padded on the right.
_POOLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda states, mask: (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "cls": lambda states, mask: states[:, 0],
    "lasttoken": lambda states, mask: states[torch.arange(len(mask)), mask.sum(1) - 1],
}


def embed(model: Any, tokenizer: Any, texts: Sequence[str], *, normalize: bool = True) -> Tensor:
    """A float32 vector for each text, pooled as `model.config.pooling_mode` says.

    A text that is longer than the model's context raises a ValueError.
    """
    if (mode := getattr(model.config, "pooling_mode", None)) not in _POOLS:
        raise ValueError(
            f"model.config.pooling_mode is {quoted(mode)}: for an embedding model whose file "
            f"names none, set it to one of {', '.join(_POOLS)}"
        )

    def pooled(batch: dict[str, Tensor]) -> Tensor:
        states = model.base_model(**batch, use_cache=False).last_hidden_state
        return _POOLS[mode](states.float(), batch["attention_mask"])

    inputs = _tokenized("texts", texts, lambda text: {"input_ids": tokenizer.encode(text)}, model)
    vectors = _in_batches(pooled, inputs, model.config.hidden_size)
    return torch.nn.functional.normalize(vectors) if normalize else vectors


def rank(model: Any, tokenizer: Any, query: str, documents: Sequence[str]) -> Tensor:
    """A float32 score for each document: BERT's first logit, or Qwen3's chance of its first label.

    A control token that is spelled in the query or in a document stays text.
    """
    if not hasattr(model, "classifier") and not hasattr(model, "score"):
        raise ValueError(f"a {type(model).__name__} is no reranker: it has no head for scores")
    if not isinstance(query, str):
        raise TypeError(f"query must be a str, got {type(query).__name__}")

    def scores(batch: dict[str, Tensor]) -> Tensor:
        if hasattr(model, "classifier"):
            return model(**batch).logits[:, :1].float()
        # The model's own `forward` would take an end token for padding.
        states = model.base_model(**batch, use_cache=False).last_hidden_state
        logits = model.score(_POOLS["lasttoken"](states, batch["attention_mask"]))
        return logits.float().softmax(-1)[:, :1]

    inputs = _tokenized("documents", documents, lambda text: _pair(tokenizer, query, text), model)
    if getattr(model.config, "type_vocab_size", 0) < 2:
        inputs = [{"input_ids": each["input_ids"]} for each in inputs]
    return _in_batches(scores, inputs, 1)[:, 0]


def _pair(tokenizer: Any, query: str, document: str) -> Inputs:
    templates = tokenizer.chat_template
    if not (isinstance(templates, dict) and "rerank" in templates):
        options = {"return_attention_mask": False, "return_token_type_ids": True}
        # Alone, an empty document would count as none.
        batch = tokenizer([query], [document], split_special_tokens=True, **options)
        return {name: rows[0] for name, rows in batch.items()}
    controls = {x.content: i for i, x in tokenizer.added_tokens_decoder.items() if x.special}
    pattern = "|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)"
    fields, tokens = {"{query}": query, "{document}": document}, []
    for index, piece in enumerate(re.split(f"({pattern})", templates["rerank"])):
        if index % 2:
            tokens.append(controls[piece])
        else:
            text = re.sub("{query}|{document}", lambda field: fields[field[0]], piece)
            tokens += tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    return {"input_ids": tokens}


def _tokenized(
    name: str, texts: Sequence[str], tokenize: Callable[[str], Inputs], model: Any
) -> list[Inputs]:
    if isinstance(texts, str):
        raise TypeError(f"{name} must be a list of str, got one str")
    inputs, most = [], model.config.max_position_embeddings
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{name}[{index}] must be a str, got {type(text).__name__}")
        is_huge = len(text) > _CHARACTERS_PER_TOKEN * most
        if is_huge or len((each := tokenize(text))["input_ids"]) > most:
            raise ValueError(f"{name}[{index}] takes more than the model's {most} tokens")
        if not each["input_ids"]:
            raise ValueError(f"{name}[{index}] has no tokens")
        inputs.append(each)
    return inputs


@torch.no_grad()
def _in_batches(
    run: Callable[[dict[str, Tensor]], Tensor], inputs: list[Inputs], width: int
) -> Tensor:
    """Texts of about one length go together, so that little is padding."""
    lengths = [len(each["input_ids"]) for each in inputs]
    order = sorted(range(len(inputs)), key=lengths.__getitem__, reverse=True)
    results, start = torch.empty(len(inputs), width, dtype=torch.float32), 0
    while start < len(order):
        longest = lengths[order[start]]
        rows = order[start : start + max(_BATCH_TOKENS // longest, 1)]
        rows = [row for row in rows if 2 * lengths[row] > longest]
        batch = {
            name: pad_sequence([torch.tensor(inputs[row][name]) for row in rows], batch_first=True)
            for name in inputs[0]
        }
        mask = torch.arange(longest) < torch.tensor([lengths[row] for row in rows])[:, None]
        results[rows] = run(batch | {"attention_mask": mask.long()})
        start += len(rows)
    return results
