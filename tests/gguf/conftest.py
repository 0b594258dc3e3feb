import copy

import pytest

from torch_cpuops.gguf.saving import model as saving

from .tiny_models import Recipe, TinyModel


@pytest.fixture(scope="session")
def _rotated_contents():
    return TinyModel(Recipe(rotation_block=128, value_heads=4, delta_head_size=32)).contents


@pytest.fixture
def contents(_rotated_contents):
    """A good rotated qwen35 file, for a test to change and write."""
    return copy.deepcopy(_rotated_contents)


@pytest.fixture(scope="module", autouse=True)
def _each_tokenizer_is_described_once():
    """Its probes take most of the time of saving a tiny model."""
    describe, known = saving.tokenizer_metadata, {}

    def once(tokenizer, *rest):
        if not hasattr(tokenizer, "backend_tokenizer"):
            return describe(tokenizer, *rest)
        parts = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, repr(tokenizer)
        if (key := repr((parts, rest))) not in known:
            known[key] = describe(tokenizer, *rest)
        return known[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "tokenizer_metadata", once)
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"
