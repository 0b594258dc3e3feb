"""Which of a file's tokens are control tokens, and which begin, pad, end or never enter a text."""

import re

from ..metadata import Metadata
from .chat_templates import read_templates

PREFIX = "tokenizer.ggml."
NORMAL, _UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_ADDED = (CONTROL, USER_DEFINED)
PHI3 = "Phi3"
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102, "mask": 103},
}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<|end|>", "<end_of_turn>", "<｜end▁of▁sentence｜>", "<|eot|>", "<|return|>", "<|call|>"),
    *("<eos>", "<turn|>", "<|tool_response>", "</s>"),
)
_MARKER = re.compile(r"[<\[]\W*\w.*[>\]]")


def special_token_id(metadata: Metadata, role: str, vocabulary_size: int) -> int | None:
    key = f"{PREFIX}{role}_token_id"
    if key in metadata:
        return metadata.integer(key, 0, vocabulary_size - 1)
    default = _DEFAULT_IDS.get(metadata.text(PREFIX + "model", default=""), {}).get(role)
    return default if default is not None and default < vocabulary_size else None


def end_token_ids(metadata: Metadata, vocabulary_size: int) -> list[int]:
    """Every token that ends an answer: a file names one, and most models stop on several."""
    ids = [special_token_id(metadata, role, vocabulary_size) for role in _END_ROLES]
    ids += _listed(metadata, "eos_token_ids", vocabulary_size)  # Ollama's
    ids += named_end_ids(_tokens(metadata), _listed_kinds(metadata))
    return [token_id for token_id in dict.fromkeys(ids) if token_id is not None]


def named_end_ids(tokens: list[str], kinds: list[int]) -> list[int]:
    """The tokens that end an answer by their spelling alone."""
    wanted = set(_END_TOKENS)
    found = {token: index for index, token in enumerate(tokens) if token in wanted}
    if {"<|return|>", "<|call|>"} <= found.keys():
        found.pop("<|end|>", None)  # gpt-oss goes on to the answer after its reasoning.
    if "</s>" in found and ("<eos>" in found or kinds[found["</s>"]] == NORMAL):
        del found["</s>"]  # HTML, to Gemma and Qwen
    return [found[token] for token in _END_TOKENS if token in found]


def stripping_tokens(model_name: str, tokens: list[str], kinds: list[int]) -> set[str]:
    """Those that swallow the white space after them. No key says so: llama.cpp goes by the name."""
    if not re.search("phi-?3", model_name, re.IGNORECASE):
        return set()
    added = {token for token, kind in zip(tokens, kinds, strict=True) if kind in _ADDED}
    return added - {"<unk>", "<s>", "<|endoftext|>"}


def suppressed_token_ids(metadata: Metadata, vocabulary_size: int) -> list[int]:
    ids = sorted(set(_listed(metadata, "suppress_tokens", vocabulary_size)))
    if len(ids) == vocabulary_size:
        raise ValueError(f"key '{PREFIX}suppress_tokens' holds every token")
    return ids


def token_kinds(metadata: Metadata) -> list[int]:
    """Converters mistype markers such as `</s>`, and give a role to text such as `!`.

    So a role makes a control token only of what is spelled as a marker.
    """
    tokens = _tokens(metadata)
    kinds = [CONTROL if kind == _UNKNOWN else kind for kind in _listed_kinds(metadata)]
    first, *fillers = (
        special_token_id(metadata, role, len(tokens)) for role in ("bos", "padding", "unknown")
    )
    fillers = [each for each in fillers if each is not None and kinds[each] != USER_DEFINED]
    for token_id in (first, *fillers, *end_token_ids(metadata, len(tokens))):
        if token_id is not None and _MARKER.fullmatch(tokens[token_id]):
            kinds[token_id] = CONTROL
    return kinds


def pad_token_id(metadata: Metadata, vocabulary_size: int) -> int | None:
    """Without a mask, `generate` hides the pad token wherever it stands, unless it ends texts.

    So one that a prompt can hold gives way to an end token.
    """
    pad = special_token_id(metadata, "padding", vocabulary_size)
    if not (tokens := _tokens(metadata)):
        return pad
    kinds, ends = token_kinds(metadata), end_token_ids(metadata, vocabulary_size)
    is_in_prompts = pad is not None and (
        pad == special_token_id(metadata, "bos", vocabulary_size)
        or any(tokens[pad] in template for template in read_templates(metadata).values())
    )
    choices = ends if pad is None or (is_in_prompts and pad not in ends) else [pad, *ends]
    return next((token_id for token_id in choices if kinds[token_id] == CONTROL), None)


def _tokens(metadata: Metadata) -> list[str]:
    return metadata.array(PREFIX + "tokens", str, default=[])


def _listed_kinds(metadata: Metadata) -> list[int]:
    listed = metadata.array(PREFIX + "token_type", int, default=[])
    return listed + [NORMAL] * (len(_tokens(metadata)) - len(listed))


def _listed(metadata: Metadata, name: str, vocabulary_size: int) -> list[int]:
    ids = metadata.array(PREFIX + name, int, default=[])
    return [token_id for token_id in ids if 0 <= token_id < vocabulary_size]
