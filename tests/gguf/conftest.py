import copy

import pytest

from .tiny_models import Recipe, TinyModel


@pytest.fixture(scope="session")
def _rotated_contents():
    return TinyModel(Recipe(rotation_block=128, value_heads=4, delta_head_size=32)).contents


@pytest.fixture
def contents(_rotated_contents):
    """A good rotated qwen35 file, for a test to change and write."""
    return copy.deepcopy(_rotated_contents)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"
