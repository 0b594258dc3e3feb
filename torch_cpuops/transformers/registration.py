"""Introduces packed models to transformers, as soon as something imports its models."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from .._core.when_imported import when_imported
from .._core.wrapping import wrap
from ..models import load_whole_adapter, needs_manifest
from ..packed import PackedTensor, are_equal, tie_shared_matrices
from .layers import packed_sequences


def register() -> None:
    """Lets `from_pretrained` open a saved packed model, as importing this package already does.

    It raises an ImportError if transformers is missing or too old for that.
    """
    _saving()


def _saving() -> Any:
    try:
        return importlib.import_module(".saving.writing", __package__)
    except ImportError as error:
        raise ImportError(
            "saving and loading packed models needs transformers 5.27 or later: "
            "install torch-cpuops with its `transformers` extra"
        ) from error


def _extend_transformers() -> None:
    from transformers.modeling_utils import PreTrainedModel

    try:
        save = _saving().save_pretrained
    except ImportError as error:  # which must not keep dense models from working
        save = functools.partial(_save_only_dense, str(error))
    methods = {
        "save_pretrained": save,
        "get_expanded_tied_weights_keys": _ties_that_hold,
        "load_adapter": load_whole_adapter,
        "get_memory_footprint": _packed_footprint,
        "__setstate__": _upgrade,
    }
    for name, around in methods.items():
        wrap(PreTrainedModel, name, around)


def _save_only_dense(why: str, stock: Callable[..., Any], model: Any, *args: Any, **kw: Any) -> Any:
    if needs_manifest(model):
        raise ImportError(why)
    return stock(model, *args, **kw)


def _ties_that_hold(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Or `tie_weights` would undo a merge, or a `skip` of one of the two layers."""
    if not (ties := stock(model, *args, **kwargs)):
        return ties
    parameters = dict(model.named_parameters(remove_duplicate=False))

    def holds(*names: str) -> bool:
        pair = [parameters.get(name) for name in names]
        return are_equal(*pair) or not any(isinstance(each, PackedTensor) for each in pair)

    return {target: source for target, source in ties.items() if holds(target, source)}


def _packed_footprint(stock: Callable[..., int], model: Any, *args: Any, **kwargs: Any) -> int:
    weights = [weight for weight in model.parameters() if isinstance(weight, PackedTensor)]
    saved = sum(w.numel() * w.element_size() - w.packed_data.nbytes for w in weights)
    return stock(model, *args, **kwargs) - saved


def retired(*_: Any) -> None:
    """What older pickles name as `num_parameters` or as a hook, which `_upgrade` drops."""


def _upgrade(stock: Callable[..., None], model: Any, state: Any) -> None:
    """Older pickles hid their ties, and had stand-ins for what packed parameters now do."""
    stock(model, state)
    own = vars(model)
    if getattr(own.get("num_parameters"), "func", None) is retired:
        del own["num_parameters"]
    for key in [key for key, hook in model._forward_pre_hooks.items() if hook is retired]:
        del model._forward_pre_hooks[key], model._forward_pre_hooks_with_kwargs[key]
        packed_sequences.allow_in(model)
    if type(own.get("hf_quantizer")).__module__.startswith("torch_cpuops."):
        del own["hf_quantizer"]
    if own.get("_tied_weights_keys") == {} and needs_manifest(model):
        del own["_tied_weights_keys"]
        tie_shared_matrices(model)
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


when_imported("transformers.modeling_utils", _extend_transformers)
