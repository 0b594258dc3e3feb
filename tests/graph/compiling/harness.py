"""The backend's own graphs, run call by call, since Inductor's C++ takes seconds for each."""

from collections import Counter

import torch
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.post_grad import view_to_reshape

from tests.support import OpsCalled
from torch_cpuops import graph
from torch_cpuops.graph.compiling.passes import rewrite_graph
from torch_cpuops.graph.compiling.report import Report
from torch_cpuops.graph.compiling.settings import constant_settings


class Interpreted:
    def __init__(self, function, skip_padding=False, dynamic=False):
        self.report, self.graphs = Report(), []

        def interpret(module, inputs, is_backward=False, **_):
            view_to_reshape(module)
            if not is_backward:
                rewrite_graph(module.graph, skip_padding, self.report)
                module.recompile()
                self.graphs.append(module)

            def boxed(arguments):
                with OpsCalled() as self.called:
                    return module(*arguments)

            boxed._boxed_call = True
            return boxed

        def backend(module, inputs):
            uncached = torch._functorch.config.patch(enable_autograd_cache=False)
            with uncached, constant_settings(module.graph):
                return compile_fx(module, inputs, interpret)

        torch.compiler.reset()
        self._compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)

    def __call__(self, *args, **kwargs):
        return self._compiled(*args, **kwargs)

    @property
    def ran(self):
        return Counter(self.called.names)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def through_compile(function, *inputs, **options):
    """The result, and how often each of our ops ran."""
    compiled = Interpreted(function, **options)
    with torch.no_grad():
        return compiled(*inputs), compiled.ran


def through_export(function, *inputs, **options):
    program = graph.rewrite(torch.export.export(Wrapped(function), inputs), **options)
    with torch.no_grad(), OpsCalled() as called:
        return program.module()(*inputs), Counter(called.names)


DOORS = {"compile": through_compile, "export": through_export}


def assert_agree(result, expected, tolerance=2e-5):
    """By the largest finite value, with NaN in the same places."""
    if isinstance(expected, tuple | list):
        for ours, theirs in zip(result, expected, strict=True):
            assert_agree(ours, theirs, tolerance)
        return
    scale = expected.detach().nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(result, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
