"""Small programs, and a conversation with one."""

import torch

from tests.blocks import random_blocks
from torch_cpuops import packed
from torch_cpuops.graph import steps as s
from torch_cpuops.graph.program import KeyValues, Part

VOCABULARY = 50


def columns(span, first, width):
    return s.Span(span.buffer, span.first + first, width)


def dense(outputs, inputs, dtype=torch.float32):
    return s.Matrix((torch.randn(outputs, inputs) / inputs**0.5).to(dtype), None, outputs)


class Builder:
    """Each method appends steps, and returns the span of the last."""

    def __init__(self, activations="float"):
        self.steps, self.activations = [], activations

    def __call__(self, step, width=0):
        self.steps.append(step)
        return s.Span(len(self.steps) - 1, 0, width or getattr(step, "x", s.Span(0, 0, 0)).width)

    def input(self, width):
        return self(s.Input(width), width)

    def matrix(self, outputs, inputs, format="Q8_0", signs=None):
        matrix = packed.pack(random_blocks(format, outputs, inputs), format)
        return s.Matrix(*matrix, self.activations, signs, 0 if signs is None else 32)

    def join(self, *parts, factor=1.0):
        return self(s.Join(parts, (factor,) * len(parts)), sum(part.width for part in parts))

    def project(self, x, matrix, bias=None):
        return self(s.Project(x, matrix, bias), matrix.outputs)

    def linear(self, x, outputs, rank=0, **options):
        out = self.project(x, self.matrix(outputs, x.width, **options))
        return self.adapt(out, x, rank) if rank else out

    def adapt(self, base, x, rank, factor=0.5):
        term = self.project(self.project(x, dense(rank, x.width)), dense(base.width, rank))
        return self(s.Add(base, term if factor is None else self.join(term, factor=factor)))

    def norm(self, x, size=0):
        size = size or x.width
        return self(s.Norm(x, size, 1e-6, False, torch.rand(size), True, None))

    def mlp(self, x, hidden=128, rank=0):
        gate, up = self.linear(x, hidden, rank), self.linear(x, hidden, rank)
        return self.linear(self(s.Activate(gate, up, "silu")), x.width, rank)

    def attention(self, x, cos, sin, layer, rank=0, **options):
        q, k, v = (self.linear(x, width, rank) for width in (128, 64, 32))
        q, k = (self(s.Rotate(self.norm(y, 32), 32, 0, cos, sin, False)) for y in (q, k))
        self(s.Store(k, v, 2, layer))
        return self.linear(self(s.Attend(q, 4, layer, 0.2, **options), 64), x.width, rank)

    def delta_net(self, x, layer):
        qkv, z = self.linear(x, 128), self.linear(x, 64)
        a, b = (self.project(x, dense(4, x.width)) for _ in "ab")
        weights = [torch.randn(shape) for shape in ((128, 1, 4), 4, 4, 16)]
        mixed = self(s.DeltaNet(qkv, z, a, b, *weights, 1e-6, (4, 16, 16), layer), 64)
        return self.linear(mixed, x.width)

    def experts(self, x, route, count, **options):
        arguments = {"hidden_features": 32, "out_features": x.width}
        for name, shape in {
            "gate": (32, x.width),
            "up": (32, x.width),
            "down": (x.width, 32),
        }.items():
            blocks = torch.stack([random_blocks("Q8_0", *shape) for _ in range(count)])
            arguments |= {
                f"{name}_data": packed.pack(blocks, "Q8_0").data,
                f"{name}_format": "Q8_0",
            }
        arguments |= {"activations": self.activations, **options}
        return self(s.Experts(x, route.buffer, tuple(arguments.items())))

    def mixture(self, x):
        route = self(s.Route(self.project(x, dense(6, x.width)), 2, "softmax", True))
        share = self(s.Activate(self.project(x, dense(1, x.width)), None, "sigmoid"))
        return self(s.Add(self.experts(x, route, 6), self(s.Multiply(self.mlp(x), share))))

    def model(self, window=20):
        """A layer of each kind, from tokens to logits. Its inputs are `cos` and `sin`, of 32."""
        x = self(s.Embed(self.matrix(VOCABULARY, 128)), 128)
        cos, sin = self.input(32), self.input(32)
        for half in (
            lambda x: self.attention(x, cos, sin, 0, window=window, sinks=torch.randn(4)),
            self.mlp,
            lambda x: self.delta_net(x, 1),
            self.mixture,
            lambda x: self.attention(x, cos, sin, 2, rank=16, softcap=3.0),
            lambda x: self.mlp(x, rank=16),
        ):
            x = self(s.Add(x, half(self.norm(x))))
        return self.linear(self.norm(x), VOCABULARY)


class Conversation:
    """The caches of one part. Rooms hold NaN wherever nothing was written."""

    def __init__(self, program, batch=1, starts=None, dtype=torch.float32, room=1000):
        self.batch, self.past = batch, 0
        self.starts = None if starts is None else torch.tensor(starts)
        self.shapes, self.firsts = program.caches, [0] * len(program.caches)
        self.caches, self.counts = [], []
        for shape in program.caches:
            if isinstance(shape, KeyValues):
                for size in shape.sizes:
                    self.caches.append(
                        torch.full((batch, shape.heads, room, size), torch.nan, dtype=dtype)
                    )
            else:
                self.caches.append(torch.zeros(batch, *shape.conv_shape, dtype=dtype))
                self.caches.append(torch.zeros(batch, *shape.state_shape))
                self.counts.append(torch.tensor(0))

    def drop_hidden(self):
        """Forgets the positions that no later token sees. NaN lies just before the rooms."""
        for index, shape in enumerate(self.shapes):
            if isinstance(shape, KeyValues) and shape.window:
                dropped = max(self.past - shape.window + 1, 0) - self.firsts[index]
                self.firsts[index] += dropped
                for place in (2 * index, 2 * index + 1):
                    self.caches[place][:, :, :dropped] = torch.nan
                    self.caches[place] = self.caches[place][:, :, dropped:]

    def part(self, tokens, kept=None, records=()):
        kept, past = tokens if kept is None else kept, self.past
        self.past += tokens
        caches = self.caches, self.firsts, self.counts
        return Part(self.batch, tokens, past, self.starts, kept, *caches, [*records])
