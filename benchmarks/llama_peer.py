"""llama.cpp, through llama-cpp-python, at torch's thread count."""

from pathlib import Path
from typing import Any

import torch


def open_llama_cpp(path: Path, **options: Any) -> Any:
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    # Flash attention is off by default in these bindings, and faster.
    options |= {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    return Llama(str(path), verbose=False, **options)
