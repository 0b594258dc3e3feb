import pytest

import torch_cpuops as cpuops
from tests.gguf.conftest import _rotated_contents, contents, path  # noqa: F401
from tests.gguf.tiny_models import Recipe, TinyModel

from .folders import save_model


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    file = tmp_path_factory.mktemp("tokenizer") / "model.gguf"
    return cpuops.load_gguf_tokenizer(TinyModel(Recipe()).contents.write(file))


@pytest.fixture
def folder(tmp_path, byte_tokenizer):
    return save_model(tmp_path / "model", byte_tokenizer)
