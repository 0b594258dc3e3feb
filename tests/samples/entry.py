"""How an op is described, and the calls that follow from that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from tests.samples.draw import FLOATS, LargeDraw
from tests.samples.raw import OP_NAMES, arguments_for, as_list, ops


@dataclass
class Op:
    name: str
    # Of a `Draw`: valid arguments by the schema's names. Those of other ops are ignored.
    describe: Callable
    # Of those arguments: the right answer under `cpuops.disabled()`. Usually the public function.
    function: Callable
    # The options of each named sample. An op without a public function has none.
    samples: dict = field(default_factory=dict)
    # Of the constant arguments: what the samples call with the rest, if not `function`.
    layer: Callable | None = None
    # Only for an op that has gradients without a `NAME_backward`.
    own_backward: bool = False

    @property
    def backward(self):
        return name if (name := f"{self.name}_backward") in OP_NAMES else None

    def arguments(self, draw):
        return arguments_for(self.name, self.describe(draw))

    def backward_arguments(self, draw):
        arguments = self.arguments(draw)
        results = as_list(getattr(ops, self.name)(**arguments))
        for key, result in zip(
            ["grad", "grad_final_state", "grad_final_cell"], results, strict=False
        ):
            arguments[key] = draw.floats(*result.shape, dtype=result.dtype)
        return arguments_for(self.backward, arguments)


def _is_input(key, value):
    return key == "indices" or (torch.is_tensor(value) and value.is_floating_point())


class Sample:
    """An op at its large sizes with set options, as a public `function` of `inputs(tokens)`."""

    def __init__(self, entry, chosen):
        self.entry, self.chosen, self.op = entry, chosen, entry.name
        self.differentiable = entry.own_backward or entry.backward is not None
        draw = LargeDraw(self.op, 1, chosen)
        arguments = entry.arguments(draw)
        assert not draw.unused, f"{self.op} has no option {draw.unused}"
        self.input_names = names = [key for key in arguments if _is_input(key, arguments[key])]
        constants = {key: value for key, value in arguments.items() if key not in names}
        self.has_packed_weights = any(key.endswith("data") for key in constants)
        call = entry.layer(**constants) if entry.layer else partial(entry.function, **constants)
        self.function = lambda *inputs: call(**dict(zip(names, inputs, strict=True)))

    def inputs(self, tokens):
        seed = torch.randint(2**31, ()).item()
        arguments = self.entry.arguments(LargeDraw(seed, tokens, self.chosen))
        return [arguments[key] for key in self.input_names]

    def raw_calls(self, tokens):
        """`(name, arguments)` of the op and of its backward, in mixed dtypes."""
        draw = LargeDraw(self.op, tokens, self.chosen, FLOATS)
        yield self.op, self.entry.arguments(draw)
        if self.entry.backward:
            yield self.entry.backward, self.entry.backward_arguments(draw)
