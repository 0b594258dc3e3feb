"""Processes that each run one checkout of the package. This file must not import it."""

import importlib
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

THIS_CHECKOUT = Path(__file__).parents[3]


def worker(checkout: Path = THIS_CHECKOUT) -> ProcessPoolExecutor:
    """Its tasks are still this checkout's, so they may use only public names."""
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, spawn, _import_from, (checkout.resolve(),))


def in_new_process(task: Callable[..., Any], *arguments: Any) -> Any:
    with worker() as fresh:
        return fresh.submit(task, *arguments).result()


def _import_from(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    found = Path(importlib.import_module("torch_cpuops").__path__[0]).resolve().parent
    sys.path.pop(0)
    if found != checkout:
        raise ImportError(f"torch_cpuops came from {found}, not from {checkout}")
