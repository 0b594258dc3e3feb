"""SmolLM2-135M, written as Q8_0, against the Hugging Face model."""

import httpx2
import pytest
import torch
from huggingface_hub import HfApi, constants
from huggingface_hub.errors import HfHubHTTPError
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.models.pretrained import download
from torch_cpuops.gguf import load_gguf, load_gguf_tokenizer, save_gguf
from torch_cpuops.text import from_messages

from .record_llama_cpp import MORE_TEXTS

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _answered(status):
    request = httpx2.Request("GET", "http://localhost")
    return HfHubHTTPError("refused", response=httpx2.Response(status, request=request))


@pytest.mark.parametrize(
    ("error", "skips"),
    [(httpx2.ConnectError("down"), True), (_answered(403), False), (TypeError("a fault"), False)],
)
def test_only_a_hub_out_of_reach_skips(monkeypatch, tmp_path, error, skips):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(HfApi, "repo_info", fail)
    with pytest.raises((pytest.skip.Exception, OSError, TypeError)) as caught:
        download(NAME)
    assert (caught.type is pytest.skip.Exception) == skips


@pytest.mark.slow
@torch.no_grad()
def test_smollm2(path):
    folder = download(NAME)
    dense = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    save_gguf(dense, original := PreTrainedTokenizerFast.from_pretrained(folder), path, "Q8_0")

    tokenizer = load_gguf_tokenizer(path)
    stored = original.backend_tokenizer.from_file(f"{folder}/tokenizer.json")
    for text in MORE_TEXTS:
        assert tokenizer.encode(text) == stored.encode(text).ids
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    inputs, expected_inputs = (
        each.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        for each in (tokenizer, original)
    )
    assert torch.equal(inputs.input_ids, expected_inputs.input_ids)
    assert [from_messages(messages, {}, tokenizer, 1024).tokens] == inputs.input_ids.tolist()

    model = load_gguf(path)
    assert model.lm_head.format == "Q8_0"
    answer, expected = (each.generate(**inputs, max_new_tokens=7) for each in (model, dense))
    assert torch.equal(answer, expected) and "Paris" in tokenizer.decode(answer[0])
    ours, theirs = (each(answer).logits[0].log_softmax(-1) for each in (model, dense))
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 0.02  # nats
