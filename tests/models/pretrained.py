import pytest
import torch
import transformers


def load(name):
    """A model of the Hub and its tokenizer. Offline, the test is skipped."""
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
        model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
