"""Records our functions and layers in a `torch.fx` graph, each as one node that calls it.

So the choice between kernel and composite is still made when the graph runs. Callers look for a
proxy only once a value has proved to be no tensor for a kernel, which costs an eager call nothing.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import Proxy
from torch.fx.node import has_side_effect
from torch.fx.proxy import TraceError

# A graph cannot name its root, so a layer that is traced alone offers itself under this name.
_ROOT = "traced_layer"


def is_traced(*values: Any) -> bool:
    return any(isinstance(value, Proxy) for value in values)


def record(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _tracer(args, kwargs).create_proxy("call_function", function, args, kwargs)


def record_write(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a call that writes an argument, which must stay even if nothing reads its result."""
    return record(has_side_effect(function), *args, **kwargs)


def record_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """As a leaf, like torch's own layers. Its hooks, which the trace has run, would run again."""
    tracer = _tracer(args, kwargs)
    return tracer.create_proxy("call_module", tracer.path_of_module(module) or _ROOT, args, kwargs)


def record_on_module(
    function: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    tracer = _tracer(args, kwargs)
    proxy = tracer.create_proxy("get_attr", tracer.path_of_module(module) or _ROOT, (), {})
    return record(function, proxy, *args, **kwargs)


def name_inputs(
    method: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Swaps the graph's inputs `*args` and `**kwargs` for the parameters of `method`."""
    tracer, positional, keywords = args.tracer, [], {}
    for proxy in (args, kwargs):
        tracer.graph.erase_node(proxy.node)
    for name, parameter in inspect.signature(method).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TraceError(
                f"{method.__qualname__} takes {parameter}: trace a module that calls the layer"
            )
        default = () if parameter.default is parameter.empty else (parameter.default,)
        proxy = tracer.create_proxy("placeholder", name, default, {})
        if parameter.kind is parameter.KEYWORD_ONLY:
            keywords[name] = proxy
        else:
            positional.append(proxy)
    return tuple(positional), keywords


def _tracer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next(value.tracer for value in (*args, *kwargs.values()) if isinstance(value, Proxy))
