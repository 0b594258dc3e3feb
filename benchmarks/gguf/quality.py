"""Tokens, perplexity and KL divergence beside llama.cpp's, on Python's language reference."""

from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_cpuops as cpuops

from ..measuring.llama_peer import open_llama_cpp

TEXT = "\n".join(topics[name] for name in sorted(topics))
CONTEXT = 512


@torch.inference_mode()
def compare_quality(ours: Path, theirs: Path, count: int, original: str | None) -> None:
    """`original` names the unquantized model. Without one, float activations stand for it."""
    peer, tokenizer = open_llama_cpp(theirs, logits_all=True), cpuops.load_gguf_tokenizer(ours)
    tokens = tokenizer.encode(TEXT, add_special_tokens=False)
    is_same = tokens == peer.tokenize(TEXT.encode(), add_bos=False)
    print(f"the text's {len(tokens):,} tokens {'equal' if is_same else 'DIFFER FROM'} llama.cpp's")
    # Evenly spaced pieces of the text.
    starts = torch.linspace(0, len(tokens) - CONTEXT, max(count // CONTEXT, 1)).int().tolist()
    pieces = tuple(tuple(tokens[start : start + CONTEXT]) for start in starts)

    def peer_logits(piece: tuple[int, ...]) -> Tensor:
        peer.reset()
        peer.eval(piece)
        return torch.tensor(peer.scores[:CONTEXT])

    results = {
        "cpuops": _log_chances(cpuops.load_gguf(ours, packed=True), pieces),
        "llama.cpp": torch.stack([peer_logits(piece).log_softmax(-1) for piece in pieces]),
    }
    if original:
        exact = _original(original, pieces)
    else:
        exact = _log_chances(cpuops.load_gguf(ours, packed=True, activations="float"), pieces)
    targets = torch.tensor(pieces)[:, 1:].flatten()
    for name, found in (results | {"exact": exact}).items():
        perplexity = F.nll_loss(found[:, :-1].flatten(0, 1), targets).exp()
        print(f"{name:10} perplexity {perplexity:.4f}; from exact: {_distance(exact, found)}")
    print(f"cpuops from llama.cpp: {_distance(results['llama.cpp'], results['cpuops'])}")


def _log_chances(model: nn.Module, pieces: tuple[tuple[int, ...], ...]) -> Tensor:
    return torch.cat([model(torch.tensor([piece])).logits.log_softmax(-1) for piece in pieces])


@cache
def _original(name: str, pieces: tuple[tuple[int, ...], ...]) -> Tensor:
    from transformers import AutoModelForCausalLM

    return _log_chances(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), pieces)


def _distance(reference: Tensor, found: Tensor) -> str:
    divergence = (reference.exp() * (reference - found)).sum(-1).mean()
    agreement = (reference.argmax(-1) == found.argmax(-1)).float().mean()
    return f"mean KL {divergence:.4f} nats, the same top token at {agreement:.1%}"
