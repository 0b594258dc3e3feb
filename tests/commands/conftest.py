from tests.gguf.conftest import _rotated_contents, contents, path  # noqa: F401
