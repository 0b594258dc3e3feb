"""llama.cpp, through llama-cpp-python, at torch's thread count."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from .answers import Tick


def open_llama_cpp(path: Path, **options: Any) -> Any:
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    # Flash attention is off by default in these bindings, and faster.
    options |= {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    return Llama(str(path), verbose=False, **options)


def llama_cpp(model: Any, prompt: list[int], count: int, tick: Tick) -> None:
    from llama_cpp import llama_get_logits_ith

    model.reset()
    for _ in range(count):
        model.eval(prompt)
        logits = np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
        prompt = [int(logits.argmax())]
        tick()
