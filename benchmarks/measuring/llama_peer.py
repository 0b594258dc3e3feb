"""llama.cpp, through llama-cpp-python, at torch's thread count."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


@contextmanager
def batched_loop(path: Path, prompts: list[list[int]], count: int) -> Iterator[Callable[[], None]]:
    """A call answers all greedily: one batch of the prompts, then one for each further token."""
    import llama_cpp as api

    model, rows = open_llama_cpp(path), sum(map(len, prompts))
    options = type(model.context_params).from_buffer_copy(model.context_params)
    options.n_seq_max, options.n_batch = len(prompts), rows
    options.n_ctx = len(prompts) * 256 * ((max(map(len, prompts)) + count) // 256 + 1)
    context, batch = (
        api.llama_init_from_model(model.model, options),
        api.llama_batch_init(rows, 0, 1),
    )

    def step(chunks: list[list[int]], pasts: list[int]) -> list[list[int]]:
        row, lasts = -1, []
        for sequence, (chunk, past) in enumerate(zip(chunks, pasts, strict=True)):
            for position, token in enumerate(chunk, past):
                row += 1
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
            batch.logits[row] = True
            lasts.append(row)
        batch.n_tokens = row + 1
        if status := api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = (api.llama_get_logits_ith(context, last) for last in lasts)
        return [[int(np.ctypeslib.as_array(x, (model.n_vocab(),)).argmax())] for x in logits]

    def run() -> None:
        api.llama_memory_clear(api.llama_get_memory(context), False)
        chunks = step(prompts, [0] * len(prompts))
        for said in range(count - 1):
            chunks = step(chunks, [len(prompt) + said for prompt in prompts])

    try:
        yield run
    finally:
        api.llama_batch_free(batch)
        api.llama_free(context)
