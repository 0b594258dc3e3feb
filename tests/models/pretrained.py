import httpx2
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import OfflineModeIsEnabled

_UNREACHABLE = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, OfflineModeIsEnabled)


def download(name):
    """The folder of a model of the Hub. The test is skipped only if no connection can be made."""
    patterns = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
    try:
        return snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
    except Exception as error:
        if isinstance(error, _UNREACHABLE) or isinstance(error.__cause__, _UNREACHABLE):
            pytest.skip(f"the Hub cannot be reached for {name}: {error}")
        raise


def load(name):
    """A model of the Hub and its tokenizer."""
    folder = download(name)
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)
