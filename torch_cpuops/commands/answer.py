"""Prints a model's answers as they come, for `generate` and `chat`."""

import argparse
import itertools
import sys
import time
from contextlib import closing
from typing import Any

import torch

from ..runtime import Sampling
from ..text import Prompt, reasoning_marks, text_stream
from . import flags
from .source import Source
from .terminal import show


class AnswerPrinter:
    def __init__(self, source: Source, tokenizer: Any, args: argparse.Namespace) -> None:
        """Loads the model."""
        self._model, self._engine = flags.load(source, args)
        self._tokenizer, self._context = tokenizer, source.text.context_length
        self._sampling = Sampling(**flags.sampling(source, args))
        self._longest = args.max_new_tokens
        self._generator = torch.Generator()
        self._generator.manual_seed(self._generator.seed() if args.seed is None else args.seed)

    def answer(self, prompt: Prompt) -> str:
        """Prints the answer and returns it. Its speed goes to stderr.

        A KeyboardInterrupt ends the answer early, and is passed on only before the first token.
        """
        length = min(self._longest, self._context - len(prompt.tokens))
        end_tokens = self._model.generation_config.eos_token_id
        text_of, is_cut = text_stream(self._tokenizer), False
        pieces = [f"{reasoning_marks(self._tokenizer).opening}\n" if prompt.opens_reasoning else ""]
        show(pieces[0])
        times = [time.perf_counter()]
        tokens = self._engine.stream(
            prompt.tokens, self._sampling, self._generator, length, end_tokens
        )
        try:
            with closing(tokens):  # which files the turn in the prefix cache
                for token in itertools.islice(tokens, length):
                    times.append(time.perf_counter())
                    if token in end_tokens:
                        break
                    pieces.append(text_of(token))
                    show(pieces[-1])
                else:
                    is_cut = True
        except KeyboardInterrupt:
            if len(times) == 1:
                raise
        show("\n")
        if is_cut:
            is_flag = length == self._longest
            limit = f"-n {length}" if is_flag else f"the model's context of {self._context}"
            print(f"the answer was cut off at the limit of tokens, {limit}", file=sys.stderr)
        print(_speeds(len(prompt.tokens), self._engine.prefixes.reused, times), file=sys.stderr)
        return "".join(pieces)


def _speeds(prompt_length: int, reused: int, times: list[float]) -> str:
    start, first, last, steps = times[0], times[1], times[-1], len(times) - 2
    computed = prompt_length - reused
    prefill = f"prefill: {computed} tokens, {computed / (first - start):.1f} tokens/s"
    rate = f", {steps / (last - first):.1f} tokens/s" if steps else ""
    reuse = f"reused: {reused} tokens; " if reused else ""
    return f"{reuse}{prefill}; decode: {steps} tokens{rate}"
