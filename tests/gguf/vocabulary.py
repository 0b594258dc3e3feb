"""The small byte-level tokenizer that the test files carry."""

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _byte_tokens():
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]


# The last merge joins an `x` to the first byte of a combining accent. Only qwen35's
# pre-tokenizer keeps those two in one piece.
MERGES = ["h e", "l l", "he ll", "Ġ w", "1 2", "x Ì"]
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TOKENS = [*_byte_tokens(), *(m.replace(" ", "") for m in MERGES), *CONTROL, "<think>", "[PAD266]"]


def tokenizer_metadata(architecture):
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35" if architecture == "qwen35" else "qwen2",
        "tokenizer.ggml.tokens": list(TOKENS),
        "tokenizer.ggml.token_type": [1] * (256 + len(MERGES)) + [3, 3, 3, 4, 5],
        "tokenizer.ggml.merges": list(MERGES),
        "tokenizer.ggml.eos_token_id": TOKENS.index("<|im_end|>"),
        "tokenizer.ggml.padding_token_id": TOKENS.index("<|endoftext|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def pair_metadata(pre):
    """A vocabulary that merges any two common characters, so that every cut shows in the tokens."""
    common = "ĠĊčĉ'.!123aehlorstwxLSÌ"
    merges = [f"{left} {right}" for left in common for right in common]
    unreachable = ["Ġworld", "123"]  # by merging
    normal = [*_byte_tokens(), *(merge.replace(" ", "") for merge in merges), *unreachable]
    control = ["<|begin_of_text|>", "<|eot_id|>", *CONTROL]
    return {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": normal + control,
        "tokenizer.ggml.token_type": [1] * len(normal) + [3] * len(control),
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": len(normal),
        "tokenizer.ggml.eos_token_id": len(normal) + 1,
    }
