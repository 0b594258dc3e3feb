"""`F.linear` on float32 arithmetic, which `patch` uses where half precision has no fast product."""

from .functions import widened_linear

__all__ = ["widened_linear"]
