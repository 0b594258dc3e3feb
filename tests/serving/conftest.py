import copy

import pytest
import torch

from tests.gguf.tiny_models import Recipe, TinyModel
from tests.gguf.vocabulary import CHAT_TEMPLATE
from torch_cpuops.runtime import Sampling

from .served import serving

TEMPLATE = (
    "{% if tools %}{{ tools[0].function.name }}{% endif %}{{ note }}{{ reasoning_effort }}"
    "{% for message in messages %}{{ message.reasoning_content }}{% endfor %}"
    "{% if wasteful %}{{ 'a' * 300000 }}{% endif %}"
    + CHAT_TEMPLATE
    + "{{ '<think>' if enable_thinking }}"
)


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """The clients and the event loop need the other cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def write_model(tmp_path_factory):
    """A hybrid model, with these keys changed."""
    original = TinyModel(Recipe(value_heads=4, delta_head_size=32)).contents

    def write(keys):
        contents = copy.deepcopy(original)
        contents.metadata |= {"qwen35.context_length": 8192} | keys
        contents.metadata = {k: v for k, v in contents.metadata.items() if v is not None}
        return contents.write(tmp_path_factory.mktemp("serving") / "model.gguf")

    return write


@pytest.fixture(scope="module")
def server(write_model):
    keys = {
        "tokenizer.ggml.padding_token_id": ord("!"),
        "tokenizer.ggml.suppress_tokens": [ord("#")],
        "tokenizer.chat_template": TEMPLATE,
        "tokenizer.chat_template.tool_use": "T{{ messages[0].tool_calls | length or '' }}"
        + TEMPLATE,
    }
    with serving(write_model(keys)) as server:
        yield server


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
def say(monkeypatch):
    """Makes a server's model give this text and an end token, as far as a grammar allows them."""

    def say(server, text):
        tokens = server.tokenizer.encode(
            text + server.tokenizer.eos_token, add_special_tokens=False
        )

        def choose(_sampling, _logits, _history, _generator, said, allowed=None):
            token = tokens[said]
            if allowed is not None and not allowed[token // 8] >> token % 8 & 1:
                raise ValueError(f"forbidden after {server.tokenizer.decode(tokens[:said])!r}")
            return token

        monkeypatch.setattr(Sampling, "choose", choose)
        return len(tokens)

    return say
