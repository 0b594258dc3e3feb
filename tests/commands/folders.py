"""Tiny models and adapters in folders, as transformers and peft save them."""

import json

import peft
import torch
from transformers import AutoModelForCausalLM

import torch_cpuops as cpuops
from tests.gguf.vocabulary import TOKENS
from tests.models import small_models
from torch_cpuops.commands.cli import main

PROMPT = small_models.tokens(1, 5)


def save_model(folder, tokenizer, **settings):
    sizes = {"vocab_size": len(TOKENS), "intermediate_size": 64, "num_hidden_layers": 1}
    small_models.build("llama", **sizes | settings).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_adapter(folder, targets=("v_proj",), **settings):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **settings)
    tuned = peft.get_peft_model(opened(folder), config)
    tuned.save_pretrained(folder.parent / "adapter", save_embedding_layers=False)
    return folder.parent / "adapter"


def opened(folder, format=None, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(folder)
    if format:
        cpuops.quantize(model, format)
    return peft.PeftModel.from_pretrained(model, adapter) if adapter else model


def logits(model):
    with torch.no_grad():
        return model(PROMPT).logits


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def error_of(capsys, *arguments):
    """The command's last line. Only progress bars may come before it."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 1
    out, err = capsys.readouterr()
    (line,) = (line for line in err.split("\n") if line and not line.startswith("\r"))
    assert not out and line.startswith("torch-cpuops: ")
    return line
