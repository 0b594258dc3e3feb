"""The models whose layers the fused ones and the plan restate."""

import functools
from typing import Any

# The start of their classes' names.
_FAMILIES = ("Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3_5", "Qwen3_5Moe")


def is_stock(module: Any, *roles: str) -> bool:
    """Whether this is transformers' own class for one of the roles, such as `"Attention"`."""
    kind = type(module)
    is_known = kind.__name__ in _names(roles)
    return is_known and kind.__module__.startswith("transformers.models.")


def has_stock_method(module: Any, name: str = "forward") -> bool:
    """False if other code has replaced or wrapped the method on the class."""
    function = getattr(type(module), name)
    while function is not None:
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if not home.startswith(("transformers.", "torch.")):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


@functools.cache
def _names(roles: tuple[str, ...]) -> set[str]:
    return {family + role for family in _FAMILIES for role in roles}
