"""SmolLM2-135M, converted to Q8_0 by the `gguf` package, against the Hugging Face model."""

import runpy
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_cpuops.gguf import load_gguf, load_gguf_tokenizer

from .record_llama_cpp import MORE_TEXTS

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = Path(__file__).parents[2] / "benchmarks" / "convert_llama.py"


@pytest.mark.slow
@torch.no_grad()
def test_smollm2(path):
    try:
        folder = snapshot_download(NAME, allow_patterns=["*.json", "model*.safetensors"])
    except Exception as error:  # The client's network errors share no narrower base.
        pytest.skip(f"{NAME} could not be downloaded: {error}")
    runpy.run_path(str(SCRIPT))["convert"](folder, path, "Q8_0")

    tokenizer, original = load_gguf_tokenizer(path), AutoTokenizer.from_pretrained(folder)
    stored = original.backend_tokenizer.from_file(f"{folder}/tokenizer.json")
    for text in MORE_TEXTS:
        assert tokenizer.encode(text) == stored.encode(text).ids
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    inputs, expected_inputs = (
        each.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        for each in (tokenizer, original)
    )
    assert torch.equal(inputs.input_ids, expected_inputs.input_ids)

    model = load_gguf(path)
    dense = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert model.lm_head.format == "Q8_0"
    answer, expected = (each.generate(**inputs, max_new_tokens=7) for each in (model, dense))
    assert torch.equal(answer, expected) and "Paris" in tokenizer.decode(answer[0])
    ours, theirs = (each(answer).logits[0].log_softmax(-1) for each in (model, dense))
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 0.02  # nats
