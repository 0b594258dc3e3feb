"""Two sources of sizes, options and tensors. One description of an op's arguments serves both."""

import itertools
import random

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Draw(random.Random):
    """Small and sometimes empty sizes, any dtype and any option, from a seed."""

    def __init__(self, seed):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))

    def size(self, *small, large, may_be_zero=True):
        return 0 if may_be_zero and self.random() < 0.04 else self.choice(small)

    def tokens(self, *small):
        return self.size(*small, large=None)

    def leading_axes(self):
        return [self.tokens(1, 2, 3, 5) for _ in range(self.randrange(3))]

    def dtype(self):
        return self.choice(FLOATS)

    def option(self, name, *values):
        return self.choice(values)

    def switch(self, name):
        return self.option(name, False, True)

    def maybe(self, name, value):
        return value if self.switch(name) else None

    def flag(self):
        return self.random() < 0.5

    def floats(self, *shape, dtype=None, low=-1.0, high=1.0):
        values = torch.empty(shape).uniform_(low, high, generator=self.generator)
        return values.to(dtype or self.dtype())

    def integers(self, values):
        return torch.as_tensor(values, dtype=self.option("integers", torch.int64, torch.int32))

    def below(self, limit, *shape):
        return torch.randint(limit, shape, generator=self.generator)


class LargeDraw(Draw):
    """The large sizes, so many tokens, and the first value of each option that is not `chosen`."""

    def __init__(self, seed, tokens, chosen, dtypes=(torch.float32,)):
        super().__init__(seed)
        self.token_count, self.chosen, self.dtypes = tokens, chosen, dtypes
        self.unused = set(chosen)

    def size(self, *small, large, may_be_zero=True):
        return large

    def tokens(self, *small):
        return self.token_count

    def leading_axes(self):
        return [2, self.token_count]

    def dtype(self):
        return self.choice(self.dtypes)

    def option(self, name, *values):
        self.unused.discard(name)
        return self.chosen.get(name, values[0])


def sequences(draw):
    """Batch, tokens, the number of sequences, the number of slots, and their arguments."""
    batch = count = draw.size(1, 2, 3, large=2)
    tokens, cu_seqlens = draw.tokens(1, 2, 5, 19), None
    if draw.switch("cu_seqlens"):
        lengths = [draw.randrange(7) for _ in range(count)]
        batch, tokens = 1, sum(lengths)
        cu_seqlens = draw.integers([0, *itertools.accumulate(lengths)])
    indices = draw.maybe("state_indices", draw.integers(draw.sample(range(-1, count + 2), count)))
    options = {
        "cu_seqlens": cu_seqlens,
        "state_indices": indices,
        "output_final_state": draw.option("output_final_state", True, False),
    }
    return batch, tokens, count, count if indices is None else count + 2, options
