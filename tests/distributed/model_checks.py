"""Sharded runs of patched and of packed models match one process."""

import copy
import io
import re
import runpy
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch.distributed.checkpoint as checkpoints
import torch.nn.functional as F
from torch import distributed
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import torch_cpuops as cpuops
from tests.gguf.tiny_models import Recipe, TinyModel
from tests.models.small_models import assert_same, build, native_calls, tokens
from tests.support import ROOT, assert_near, assert_same_bits
from tests.transformers.generation import models as loaded
from torch_cpuops.packed import PackedModule, PackedTensor
from torch_cpuops.transformers import describe_plan

WHOLE, BY_TOKEN = Replicate(), Shard(1)
# Halves of these fill the kernels' strips of 64 rows, so that bytes can be compared.
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "vocab_size": 128}


def patched_pair(family="llama"):
    model = build(family)
    cpuops.patch(model)
    return model, build(family)


def packed_pair(**overrides):
    model = build("llama", **SIZES, attention_bias=True, mlp_bias=True, **overrides)
    cpuops.quantize(model, "Q4_0")
    for layer in model.modules():
        if isinstance(layer, cpuops.PackedLinear):
            layer.activations = "float"  # int8 would turn a last bit's difference into a step
    return model, copy.deepcopy(model)


def layer_plan(prefix, **rowwise):
    columns = ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj")
    return {
        **{prefix + name: ColwiseParallel() for name in columns},
        prefix + "self_attn.o_proj": RowwiseParallel(**rowwise),
        prefix + "mlp.down_proj": RowwiseParallel(**rowwise),
    }


def tensor_plan():
    return {
        "model.embed_tokens": RowwiseParallel(input_layouts=WHOLE),
        **layer_plan("model.layers.*."),
        "lm_head": ColwiseParallel(output_layouts=WHOLE),
    }


def sequence_plan():
    by_token = {"output_layouts": BY_TOKEN, "use_local_output": False}
    return {
        "model.embed_tokens": RowwiseParallel(input_layouts=WHOLE, **by_token),
        "model.layers.*.*_layernorm": SequenceParallel(),
        "model.layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": BY_TOKEN},
            desired_input_kwarg_layouts={"hidden_states": WHOLE},
        ),
        "model.layers.*.mlp": PrepareModuleInput(
            input_layouts=BY_TOKEN, desired_input_layouts=WHOLE
        ),
        **layer_plan("model.layers.*.", **by_token),
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=BY_TOKEN, output_layouts=WHOLE),
    }


def learn(model, batch):
    logits = model(batch, use_cache=False).logits
    F.cross_entropy(logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten()).backward()
    return logits.detach()


def assert_learns_alike(model, reference, kernels, own_rows=slice(None)):
    batch = tokens(2, 6)
    with native_calls() as calls:
        logits = learn(model, batch[own_rows])
    assert all(calls[name] and calls[name + "_backward"] for name in kernels), calls
    assert_same(logits, learn(reference, batch)[own_rows])
    for name, parameter in reference.named_parameters():
        gradient = model.get_parameter(name).grad
        assert_same(
            gradient.full_tensor() if isinstance(gradient, DTensor) else gradient, parameter.grad
        )


def assert_generates_alike(model, reference):
    prompt = tokens(2, 4)
    loaded.assert_alike(loaded.answer(model, prompt, 3), loaded.answer(reference, prompt, 3))


def packed_bytes(model):
    storages = [
        m.packed_data.untyped_storage() for m in model.modules() if isinstance(m, PackedModule)
    ]
    header = 64
    return sum({storage.data_ptr(): storage.nbytes() - header for storage in storages}.values())


def check_tensor_parallel_patched(mesh):
    model, stock = patched_pair()
    parallelize_module(model, mesh, tensor_plan())
    assert_learns_alike(model, stock, ["silu_and_mul", "rms_norm"])
    assert_generates_alike(model, stock)


def check_tensor_parallel_packed(mesh):
    for tied in (False, True):
        model, whole = packed_pair(tie_word_embeddings=tied)
        parallelize_module(model, mesh, tensor_plan())
        assert 2 * packed_bytes(model) == packed_bytes(whole) > 0
        assert model.num_parameters() == whole.num_parameters()
        assert_learns_alike(model, whole, ["packed_linear", "silu_and_mul"])
        assert_generates_alike(model, whole)


def check_sequence_parallel(mesh):
    for (model, reference), kernel in (
        (patched_pair(), "silu_and_mul"),
        (packed_pair(), "packed_linear"),
    ):
        parallelize_module(model, mesh, sequence_plan())
        assert_learns_alike(model, reference, [kernel, "rms_norm"])
        assert_generates_alike(model, reference)


def check_fully_sharded(mesh):
    rank = mesh.get_local_rank()
    for (model, reference), kernels in (
        (patched_pair("qwen3_5"), ["gated_delta_rule", "causal_conv1d", "silu_and_mul"]),
        (packed_pair(), ["packed_mlp", "packed_linear"]),
    ):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        assert all(isinstance(each, DTensor | PackedTensor) for each in model.parameters())
        assert_learns_alike(model, reference, [*kernels, "rms_norm"], slice(rank, rank + 1))
        assert_generates_alike(model, reference)


def check_the_plan_runs_only_the_whole_layers(mesh):
    for plan, expected in (
        (layer_plan("model.layers.0."), [False, True]),
        (
            {name: tensor_plan()[name] for name in ("model.embed_tokens", "lm_head")},
            [True, True, False],
        ),
    ):
        model, whole = packed_pair()
        parallelize_module(model, mesh, plan)
        report = describe_plan(model)
        assert [entry.replaced for entry in report.entries] == expected, report
        prompt = tokens(1, 4)
        with loaded.planned() as counts:
            answer = loaded.answer(model, prompt, 3)
        assert counts.layers == 3 * sum(expected)
        loaded.assert_alike(answer, loaded.answer(whole, prompt, 3))


def check_a_loaded_hybrid_model(mesh):
    """Ternary and rotated. Its delta net has fixed numbers of heads, so it gets whole tensors."""
    recipe = Recipe(rotation_block=128, grouped=False, value_heads=4, delta_head_size=32)
    model, dense = loaded.pair(recipe)
    with pytest.raises(ValueError, match="ColwiseParallel"):
        parallelize_module(model, mesh, {"model.layers.0.linear_attn.out_proj": RowwiseParallel()})
    plan = layer_plan("model.layers.1.")
    plan["model.layers.0.linear_attn.*proj*"] = ColwiseParallel(output_layouts=WHOLE)
    parallelize_module(model, mesh, plan)
    assert_generates_alike(model, dense)


def check_a_gathered_state_dict(mesh):
    (saved, whole), (model, _) = packed_pair(), packed_pair(seed=1)
    for each in (saved, model):
        parallelize_module(each, mesh, tensor_plan())
    full = StateDictOptions(full_state_dict=True)
    assert_same_bits(state := get_model_state_dict(saved, options=full), whole.state_dict())
    set_model_state_dict(model, state, options=full)
    assert_near(model(tokens(1, 4)).logits, whole(tokens(1, 4)).logits)


def check_a_distributed_checkpoint(mesh):
    (saved, whole), (model, _) = packed_pair(), packed_pair(seed=1)
    for each in (saved, model):
        parallelize_module(each, mesh, tensor_plan())
    with tempfile.TemporaryDirectory() as own_folder:
        distributed.broadcast_object_list(folders := [own_folder])
        checkpoints.save(saved.state_dict(), checkpoint_id=folders[0])
        for each in (model, packed_pair(seed=2)[0]):
            checkpoints.load(state := each.state_dict(), checkpoint_id=folders[0])
            each.load_state_dict(state)
            assert_near(each(tokens(1, 4)).logits, whole(tokens(1, 4)).logits)


def check_the_example(mesh):
    main = runpy.run_path(str(ROOT / "examples/tensor_parallel.py"))["main"]
    tiny = TinyModel(Recipe("qwen3", "Q8_0", tied=True))
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed:
        path = tiny.contents.write(Path(folder, "model.gguf"))
        main([str(path), "--prompt", "Hello", "--tokens", "4"])
        model, tokenizer = cpuops.load_gguf(path), cpuops.load_gguf_tokenizer(path)
    memory, _, text = printed.getvalue().partition("\n")
    own, whole = map(float, re.findall(r"\d+\.\d+", memory))
    assert own < 0.55 * whole  # the vocabulary's halves are padded
    inputs = tokenizer("Hello", return_tensors="pt")
    (answer,) = model.generate(**inputs, max_new_tokens=4, do_sample=False)
    expected = tokenizer.decode(answer, skip_special_tokens=True) + "\n"
    assert text == (expected if mesh.get_rank() == 0 else "")
