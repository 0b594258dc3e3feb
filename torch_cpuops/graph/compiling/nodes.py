"""Reads the nodes of a functional ATen graph, whose sizes may be symbolic."""

import math
import operator
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._core.dispatch import KERNEL_DTYPES
from ..probes import NotEquivalent
from ..tape import named_arguments

Size = Any  # an int or a torch.SymInt

RESHAPES = frozenset({"view", "reshape", "_unsafe_view", "unsqueeze", "squeeze"})
CASTS = frozenset({"convert_element_type", "_to_copy"})
COPIES = CASTS | {"clone", "alias", "lift_fresh_copy"}
PERMUTATIONS = frozenset({"permute", "transpose", "t"})
PACKED_PRODUCTS = frozenset({"cpuops.packed_linear", "cpuops.packed_mlp"})
DENSE_PRODUCTS = frozenset({"mm", "addmm"})
PRODUCTS = PACKED_PRODUCTS | DENSE_PRODUCTS
ATTENTIONS = frozenset({"cpuops.encoder_attention", "cpuops.decode_attention"})

NO_KERNEL = "no kernel computes it"

_UNTAGGED_POINTWISE = frozenset({"gelu", "fma", "rsub", "__and__", "__or__"})


def call_of(node: Node) -> Any:
    """A result that is taken from a tuple counts as the call which gave that."""
    return node.args[0] if node.target is operator.getitem else node


def index_of(node: Node) -> Any:
    """Its place in that tuple, or None."""
    return node.args[1] if node.target is operator.getitem else None


def name_of(node: Node) -> str:
    """Such as "add" for torch's own ops and "cpuops.gelu" for others. Empty for anything else."""
    op = call_of(node).target
    if not hasattr(op, "overloadpacket"):
        return ""
    if op is torch.ops.aten.view.dtype:
        return "view_as_dtype"
    return str(op.overloadpacket).removeprefix("aten.").removeprefix("prims.")


def named(graph: Graph, names: Iterable[str]) -> list[Node]:
    """The calls of these ops."""
    return [node for node in graph.nodes if name_of(node) in names and call_of(node) is node]


def arguments_of(node: Node) -> dict[str, Any]:
    call = call_of(node)
    return named_arguments(call.target, call.args, call.kwargs)


def example_of(node: Node) -> Any:
    return node.meta.get("val")


def operands_of(node: Node) -> list[Node]:
    """The tensors that it reads."""
    return [x for x in call_of(node).all_input_nodes if isinstance(example_of(x), Tensor)]


def users_of(node: Node) -> Iterator[Node]:
    for user in node.users:
        has_several = user.op != "output" and isinstance(example_of(user), tuple | list)
        yield from user.users if has_several else [user]


def has_symbolic_arguments(node: Node) -> bool:
    return len(operands_of(node)) < len(call_of(node).all_input_nodes)


def is_plain(node: Node) -> bool:
    """Whether it is a float tensor that the kernels take, whose sizes depend on no values."""
    x = example_of(node)
    return (
        isinstance(x, Tensor)
        and x.device.type == "cpu"
        and x.dtype in KERNEL_DTYPES
        and x.layout is torch.strided
        and all(map(usual, x.shape))
    )


def require_plain(tensors: Iterable[Node]) -> None:
    for x in tensors:
        if not is_plain(x):
            is_float = isinstance(example_of(x), Tensor) and example_of(x).is_floating_point()
            raise NotEquivalent("no kernel takes its dtype or device" if is_float else NO_KERNEL)


def is_pointwise(node: Node) -> bool:
    name, tags = name_of(node), getattr(node.target, "tags", ())
    if "." in name or torch.Tag.nondeterministic_seeded in tags or node.is_impure():
        return False
    return torch.Tag.pointwise in tags or name in _UNTAGGED_POINTWISE or name in COPIES


def writes_early(node: Node) -> bool:
    """In place, as FSDP does. The copies into a graph's inputs come after all else."""
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable and name_of(node) != "copy_"


def keeps_order(node: Node) -> bool:
    """Whether it has the very elements of its operand, in their order."""
    if name_of(node) in PERMUTATIONS:
        sizes = zip(permutation_of(node), shape_of(node), strict=True)
        order = [axis for axis, size in sizes if not same(size, 1)]
        return order == sorted(order)
    if name_of(node) not in (RESHAPES | COPIES | {"expand"}) - CASTS:
        return False
    return same(math.prod(shape_of(node)), math.prod(shape_of(operands_of(node)[0])))


def aliases_of(node: Node) -> list[Node]:
    """Itself and the earlier nodes whose order it keeps, the nearest first."""
    found = [node]
    while keeps_order(found[-1]):
        found.append(operands_of(found[-1])[0])
    return found


def permutation_of(node: Node) -> list[int]:
    """For each axis of a permutation's result, that of its operand."""
    given, order = arguments_of(node), list(range(len(shape_of(node))))
    if "dim0" in given and order:
        order[given["dim0"]], order[given["dim1"]] = order[given["dim1"]], order[given["dim0"]]
        return order
    return [order[axis] for axis in given.get("dims", order[::-1])]


def nearest_product(node: Node) -> Node | None:
    waiting, seen = [node], {node}
    for each in waiting:
        if name_of(each) in PRODUCTS:
            return each
        waiting += [x for x in operands_of(each) if x not in seen]
        seen.update(operands_of(each))
    return None


def input_of(product: Node) -> Node:
    return product.args[name_of(product) == "addmm"]  # type: ignore[return-value]


def shape_of(node: Node) -> list[Size]:
    return [plain(size) for size in example_of(node).shape]


def plain(size: Size) -> Size:
    """An int, if it can have only one value."""
    if type(size) is int or size.node.expr.is_Integer:
        return int(size)
    is_fixed = _has_quotient(size) and statically_known_true(size == usual(size))
    return usual(size) if is_fixed else size


def usual(size: Size) -> int:
    """Its value in the example, or 0 if it depends on a tensor's values."""
    return size if type(size) is int else size.node.hint or 0


def key_of(size: Size) -> Hashable:
    """Sizes with one key are equal in every call. Comparing them would add a guard."""
    size = plain(size)
    return size if type(size) is int else size.node.expr.expand()


def same(a: Size, b: Size) -> bool:
    if key_of(a) == key_of(b):
        return True
    return any(map(_has_quotient, (a, b))) and statically_known_true(a == b)


def _has_quotient(size: Size) -> bool:
    """A guard on such a size, as from `chunk`, leaves its symbols in place."""
    return type(size) is not int and not size.node.expr.is_polynomial()


def same_sizes(a: Collection[Size], b: Collection[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def quotient(a: Size, b: Size) -> Size | None:
    """None unless `b` divides `a` in every call."""
    if same(a, b) or same(b, 1):
        return a if same(b, 1) else 1
    found = plain(a // b)
    return found if same(found * b, a) else None
