"""Exports take seconds each, so one module makes many raw calls."""

from collections import Counter

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.samples.raw import run_on_copies


def export(module, *inputs, **options):
    """The program, which runs under ONNX Runtime when called, and how often it has each op."""
    program = torch.onnx.export(module, inputs, verbose=False, **options)
    return program, Counter(node.op_type for node in program.model.graph)


class Calls(nn.Module):
    """Holds the packed matrices of `(name, arguments)` calls, whose other tensors are `inputs`."""

    def __init__(self, calls):
        super().__init__()
        self.names = [name for name, _ in calls]
        leaves, self.spec = tree_flatten([arguments for _, arguments in calls])
        self.options = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]
        self.places, self.inputs = [], []
        for place, leaf in enumerate(leaves):
            if torch.is_tensor(leaf) and leaf.dtype is torch.uint8:
                self.register_buffer(f"matrix{place}", leaf)
            elif torch.is_tensor(leaf):
                self.places.append(place)
                self.inputs.append(leaf.contiguous())
        self.eval()

    def forward(self, inputs):
        """All that the calls return and write."""
        leaves = [getattr(self, f"matrix{i}", leaf) for i, leaf in enumerate(self.options)]
        for place, x in zip(self.places, inputs, strict=True):
            leaves[place] = x
        results = map(run_on_copies, self.names, tree_unflatten(leaves, self.spec))
        return [result.view(-1) for call in results for result in call]  # checks the strides
