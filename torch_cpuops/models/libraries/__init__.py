"""What peft, diffusers and other savers need of a packed model. Each waits for its library."""

from . import adapters, attention_adapters, gguf_linear, savers  # noqa: F401
