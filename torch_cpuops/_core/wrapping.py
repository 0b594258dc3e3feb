"""Puts our code around a method of another library's class, where that offers no hook."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the stock function, and then the call's arguments.

    A release without the method is left alone: this runs while that library is being imported.
    """
    if (stock := getattr(owner, name, None)) is None:
        return

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    setattr(owner, name, wrapped)
