"""The private names of other libraries that the package uses, and why no public one serves.

A row is a function. Its decorator has the names, its docstring the reason, and its body checks that
they still do what we rely on. `test_private_names.py` runs each, and holds the list to the source.
"""

import inspect

import pytest
import torch
import transformers
from torch import nn

from tests.models.small_models import build

ROWS = {}
# These only look like somebody else's.
OUR_OWN = {"_activation_when_dense", "_dense", "_rows", "_separate_sequences"}
OUR_OWN |= {"_backward", "_out", "_reverse"}  # the ends of names


def uses(*names):
    def add(check):
        ROWS[check] = ROWS.get(check, ()) + names
        return check

    return add


def source_of(owner, name):
    return inspect.getsource(inspect.unwrap(getattr(owner, name)))


# torch.nn


@uses("_modules", "_parameters", "_buffers")
def a_modules_tables():
    """`getattr` takes a microsecond more, and `setattr` would run hooks on a probe's twin."""
    norm = nn.BatchNorm1d(2)
    norm.child = child = nn.ReLU()
    assert vars(norm)["_modules"] == {"child": child}
    assert vars(norm)["_parameters"]["weight"] is norm.weight
    assert vars(norm)["_buffers"]["running_mean"] is norm.running_mean


@uses("_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
@uses("_backward_hooks", "_backward_pre_hooks", "_load_state_dict_pre_hooks")
def a_modules_hooks():
    """Nothing public lists them, and a fused call must skip none."""
    module = nn.ReLU()
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        table = getattr(module, f"_{kind.removeprefix('full_')}_hooks")
        with getattr(module, f"register_{kind}_hook")(print):
            assert list(table.values()) == [print]
        assert not table
    handle = module.register_forward_pre_hook(print, with_kwargs=True)
    assert handle.id in module._forward_pre_hooks_with_kwargs
    module.register_load_state_dict_pre_hook(print)
    (wrapped,) = module._load_state_dict_pre_hooks.values()
    assert (wrapped.hook, wrapped.with_module) == (print, True)


@uses("_global_forward_hooks", "_global_forward_pre_hooks")
@uses("_global_backward_hooks", "_global_backward_pre_hooks")
def global_hooks():
    """Likewise, of those on every module."""
    home = nn.modules.module
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        with getattr(home, f"register_module_{kind}_hook")(print):
            assert print in getattr(home, f"_global_{kind.removeprefix('full_')}_hooks").values()


@uses("_apply", "_save_to_state_dict", "_load_from_state_dict")
def moving_saving_and_loading():
    """`to` has no hook, and those of state dicts run too late to keep a weight from expanding."""
    seen = []

    class Own(nn.Module):
        def _apply(self, fn, recurse=True):
            seen.append(fn(torch.ones(1)).dtype)

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[prefix + "blocks"] = 1

        def _load_from_state_dict(self, state, prefix, metadata, strict, missing, spare, errors):
            seen.append(state[prefix + "blocks"])

    model = nn.Sequential(Own()).half()
    model.load_state_dict(model.state_dict())
    assert seen == [torch.float16, 1]


@uses("_replicate_for_data_parallel", "_compiled_call_impl")
def what_a_shallow_copy_shares():
    """No hook tells of a replica, and a copy's compiled call would run the original."""
    module = nn.ReLU()
    module.mark = mark = object()
    assert module._replicate_for_data_parallel().mark is mark
    module._compiled_call_impl = lambda: mark
    assert module() is mark


@uses("_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_init_flat_weights")
def a_recurrent_layers_second_list():
    """It would keep the dense weights alive, and nothing public rebuilds it."""
    layer = nn.GRU(2, 2)
    del layer._flat_weights, layer._flat_weight_refs
    layer._init_flat_weights()
    assert layer._flat_weights_names == [name for name, _ in layer.named_parameters()]
    assert layer._flat_weights[0] is layer._flat_weight_refs[0]() is layer.weight_ih_l0


@uses("_conv_forward", "_reset_parameters", "_sa_block", "_ff_block")
def what_subclasses_of_torchs_layers_override():
    """A packed layer is such a subclass, and must notice somebody else's override."""
    conv, x = nn.Conv1d(2, 2, 2, stride=2), torch.randn(1, 2, 4)
    assert torch.equal(conv._conv_forward(x, conv.weight, conv.bias), conv(x))
    layer = nn.TransformerEncoderLayer(4, 1, norm_first=True)
    layer.self_attn.in_proj_bias.data.fill_(1)
    layer.self_attn._reset_parameters()
    assert not layer.self_attn.in_proj_bias.any()
    layer._sa_block = layer._ff_block = lambda *_, **__: 1
    assert torch.equal(layer(x), x + 1 + 1)


# Tensors and dispatch


@uses("_version")
def the_count_of_writes():
    """Comparing the values would cost what sharing a result saves."""
    x = torch.ones(2)
    x[:1].clamp_(max=5)
    assert x._version == 1


@uses("_make_wrapper_subclass", "_disabled_torch_function_impl", "_DisableTorchDispatch", "_C")
@uses("_is_param")
def a_tensor_without_memory():
    """These are torch's only way to write one, and to make it a parameter without a `detach`."""

    class Hollow(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return torch.tensor(7)

    x = torch.Tensor._make_wrapper_subclass(Hollow, (2, 3), (3, 1), 0)
    assert x.sum() == 7 and not isinstance(x, nn.Parameter)
    with torch._C._DisableTorchDispatch():
        assert torch.empty_like(x).shape == (2, 3)
    x._is_param = True
    assert isinstance(x, nn.Parameter)


@uses("_swap_tensor_impl")
def changing_a_tensor_in_place():
    """`torch.utils.swap_tensors` refuses one that has views, or that a compiled graph has seen."""
    x = torch.zeros(2)
    view = x[:1]
    torch._C._swap_tensor_impl(x, torch.ones(3, dtype=torch.float16))
    assert (x.tolist(), x.dtype, view.item()) == ([1, 1, 1], torch.float16, 0)


@uses("_nested_tensor_size", "_nested_compute_contiguous_strides_offsets")
@uses("_nested_view_from_buffer")
def strided_nested_tensors():
    """`nn.TransformerEncoder` makes them, and the public functions copy them row by row."""
    sizes = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(3, 2)])._nested_tensor_size()
    assert sizes.tolist() == [[1, 2], [3, 2]]
    layout = torch._nested_compute_contiguous_strides_offsets(sizes)
    nested = torch._nested_view_from_buffer(torch.arange(8.0), sizes, *layout)
    assert nested.unbind()[1][0].tolist() == [2, 3]


@uses("_are_functorch_transforms_active", "_functorch", "_current_level")
def whether_a_transform_runs():
    """The kernels have no rules for those, and nothing public tells of them."""
    from torch._C._functorch import is_batchedtensor
    from torch.autograd import forward_ad

    def state(x):
        is_active = torch._C._are_functorch_transforms_active()
        return torch.tensor([is_active, is_batchedtensor(x), forward_ad._current_level >= 0])

    x = torch.ones(1)
    assert state(x).tolist() == [False, False, False]
    assert torch.vmap(state)(x)[0].tolist() == [True, True, False]
    with forward_ad.dual_level():
        assert state(x).tolist() == [False, False, True]


@uses("_python_dispatch", "_disable_current_modes", "_len_torch_dispatch_stack")
def dispatch_modes():
    """They have no public home."""
    from torch.utils._python_dispatch import _disable_current_modes
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        assert torch._C._len_torch_dispatch_stack() == 1
        with _disable_current_modes():
            assert torch._C._len_torch_dispatch_stack() == 0


@uses("_set_grad_enabled")
def how_a_recording_sees_no_grad():
    """A function mode is told of the switch under this name alone."""
    seen = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Recorder(), torch.no_grad():
        assert torch._C._set_grad_enabled in seen


@uses("_ops", "_schema")
def an_ops_schema():
    """Rules for all ops are written once from their arguments, which nothing public lists."""
    op = torch.ops.aten.add_.Tensor
    assert isinstance(op, torch._ops.OpOverload)
    own, _, alpha = op._schema.arguments
    assert (own.name, own.is_write, alpha.default_value) == ("self", True, 1)


@uses("_pytree")
def nested_arguments():
    """The public module is a dependency of its own, and does not know torch's containers."""
    from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

    assert tree_leaves(tree_map(str, tree_map_only(int, abs, ([-1], {"a": -2.0})))) == ["1", "-2.0"]


@uses("_is_mkldnn_bf16_supported", "_is_mkldnn_fp16_supported")
def what_onednn_multiplies():
    """PyTorch chooses its product by these, and `torch.backends.mkldnn` does not offer them."""
    if torch.backends.mkldnn.is_available():
        assert type(torch.ops.mkldnn._is_mkldnn_bf16_supported()) is bool
        assert type(torch.ops.mkldnn._is_mkldnn_fp16_supported()) is bool


# The compiler, the exporter and distributed tensors


@uses("_check", "_assert_async")
def checks_inside_a_graph():
    """A Python `if` on a value would break the graph."""
    torch._check(True)
    with pytest.raises(RuntimeError, match="the cause"):
        torch._assert_async(torch.tensor(False), "the cause")


@uses("_subclasses", "_higher_order_ops", "_inductor")
def functionalization():
    """A custom op that writes a view has no public way to keep its place: `written_views.py`."""
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch._inductor import lowering, virtualized
    from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    x = torch.ones(2)
    assert is_fake(FakeTensorMode().from_tensor(x)) and not is_fake(x)
    assert get_base(x[:1]) is x
    assert hasattr(FunctionalTensorMode, "__torch_dispatch__") and hasattr(virtualized.V, "graph")
    assert callable(lowering.register_lowering) and torch.ops.aten.cat.default in lowering.lowerings


@uses("_internal", "_torchlib", "_torchlib_registry")
def the_exporters_table():
    """The public one is an argument of each export, which a library cannot add to."""
    from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

    assert {"target", "trace_only"} <= set(inspect.signature(onnx_impl).parameters)


@uses("_local_tensor")
def a_ranks_own_part():
    """`to_local` goes through autograd, below which our rules run."""
    from torch.distributed.tensor import DTensor

    assert "_local_tensor" in DTensor.__slots__
    assert "self._local_tensor" in source_of(DTensor, "to_local")


@uses("_fully_shard", "_fsdp_init", "_get_managed_states")
def what_fsdp_shards():
    """`ignored_params` is an argument of each call, which a library cannot add to."""
    from torch.distributed.fsdp._fully_shard import _fsdp_init

    layer = nn.Linear(2, 2)
    (kept,), _ = _fsdp_init._get_managed_states([layer], {layer.weight})
    assert kept is layer.bias


@uses("_softmax", "_safe_softmax", "_to_copy", "_unsafe_view", "_assert_tensor_metadata")
@uses("_scaled_dot_product_flash_attention_for_cpu")
def the_ops_of_a_traced_graph():
    """The backend must know them to read one."""
    aten, x = torch.ops.aten, torch.ones(1, 1, 2, 2)
    assert aten._softmax(x, -1, False).equal(aten._safe_softmax(x, -1))
    assert aten._unsafe_view(aten._to_copy(x), [4]).equal(x.flatten())
    assert aten._assert_tensor_metadata(x, dtype=x.dtype) is None
    named = {"dropout_p": 0.0, "is_causal": False, "attn_mask": None, "scale": None}
    attend = aten._scaled_dot_product_flash_attention_for_cpu
    assert attend(query=x, key=x, value=x, **named)[0].equal(x)


@uses("_dynamo", "_stable_hash_for_caching")
def what_dynamo_does_with_floats_and_subclasses():
    """Nothing public keeps one float constant, or gives a subclass its part of a cache's key."""
    from torch._dynamo.symbolic_convert import TensorifyState
    from torch._functorch._aot_autograd import autograd_cache

    assert torch._dynamo.config.assume_static_by_default and callable(TensorifyState.clear)
    assert "tensor._stable_hash_for_caching()" in inspect.getsource(autograd_cache)


# transformers


@uses("_apply_gate", "_experts_implementation", "_is_expert_parallel")
def the_experts_gate():
    """It is how a model tells the shared implementations what lies between the two products."""
    model, seen = build("mixtral"), []
    experts = model.model.layers[0].mlp.experts
    model.set_experts_implementation("grouped_mm")
    assert model.config._experts_implementation == "grouped_mm"
    assert experts._is_expert_parallel is False
    experts._apply_gate = lambda both: seen.append(both) or both.chunk(2, -1)[0]
    model(torch.tensor([[3]]))
    assert seen[0].shape == (2, 2 * model.config.intermediate_size)


@uses("_attn_implementation")
def the_attention_functions_name():
    """A model has a public setter, and no getter."""
    model = build("llama")
    model.set_attn_implementation("eager")
    assert model.config._attn_implementation == "eager"


@uses("_short_conv", "_kernel_funcs")
def a_delta_nets_other_code():
    """Qwen4 has a second convolution there, and `kernelize` swaps these functions."""
    assert any(hasattr(module, "_short_conv") for module in build("qwen4_moe").modules())
    functions = build("qwen3_5").model.layers[0].linear_attn._kernel_funcs
    assert functions and not any("forward" in vars(each) for each in functions.values())


@uses("_is_hf_initialized")
def weights_that_are_not_drawn_again():
    """`from_pretrained` initializes every module and parameter that lacks this mark."""
    model = build("llama")
    for marked in (True, False):
        model.lm_head.weight.data.zero_()
        model.lm_head._is_hf_initialized = model.lm_head.weight._is_hf_initialized = marked
        model.initialize_weights()
        assert model.lm_head.weight.any() != marked


@uses("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected", "_tied_weights_keys")
def what_a_load_expects():
    """A quantizer has no hook for keys that the model lacks. Older pickles hid their ties."""
    model = build("llama")
    assert model._tied_weights_keys == {"lm_head.weight": "model.embed_tokens.weight"}
    source = inspect.getsource(transformers.PreTrainedModel._adjust_missing_and_unexpected_keys)
    for name in ("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"):
        assert hasattr(model, name) and f"self.{name}" in source


@uses("_process_model_before_weight_loading")
def a_quantizers_steps():
    """`HfQuantizer` asks its subclasses to define this."""
    from transformers.quantizers import HfQuantizer

    source = source_of(HfQuantizer, "preprocess_model")
    assert "self._process_model_before_weight_loading(model" in source


@uses("_sample", "_prefill", "_update_model_kwargs_for_generation", "_get_logits_processor")
def the_steps_of_generate():
    """Our loop must not skip somebody's override of these, and beams have no public sampler."""
    model, called = build("llama"), []

    class Own(type(model)):
        pass

    for name in ROWS[the_steps_of_generate]:
        stock = getattr(Own, name)
        setattr(Own, name, lambda *a, _n=name, _f=stock, **k: called.append(_n) or _f(*a, **k))
    model.__class__ = Own
    model.generate(torch.tensor([[3]]), max_new_tokens=2)
    assert set(called) == set(ROWS[the_steps_of_generate])


# peft and accelerate


@uses("_hf_peft_config_loaded")
def whether_only_an_adapter_is_saved():
    """`save_pretrained` decides by this, and `active_adapters` raises without one."""
    import peft

    model = build("llama")
    assert not model._hf_peft_config_loaded
    model.add_adapter(peft.LoraConfig(r=1))
    assert model._hf_peft_config_loaded


@uses("_check_forward_args")
def loras_own_checks():
    """Our `forward` for packed attention must refuse what peft's does."""
    import peft

    config = peft.LoraConfig(r=1, target_modules=["0"])
    layer = peft.inject_adapter_in_model(config, nn.Sequential(nn.MultiheadAttention(2, 1)))[0]
    with pytest.raises(TypeError, match="mixed adapter batches"):
        layer._check_forward_args(torch.ones(2, 2), adapter_names=["default"])


@uses("_old_forward")
def the_forward_under_an_offloading_hook():
    """accelerate keeps it there, and a replacement must go beneath the hook."""
    from accelerate.hooks import ModelHook, add_hook_to_module

    module = add_hook_to_module(nn.ReLU(), ModelHook())
    module._old_forward = lambda: 7
    assert module() == 7
