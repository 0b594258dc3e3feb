"""The patch belongs to one instance, comes off again, and survives what people do with models."""

import copy
import gc
import io
import weakref

import pytest
import torch
import transformers

import torch_cpuops as cpuops
from tests.models.small_models import (
    assert_same,
    build,
    logits,
    native_calls,
    stock_and_patched,
    tokens,
)
from torch_cpuops.transformers import patch, unpatch

PROMPT = tokens(2, 9)


def run(model):
    with native_calls() as calls:
        result = logits(model, PROMPT)
    return result, calls


def attributes(model):
    return [(type(m), set(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()]


def test_other_instances_stay_stock():
    before, patched = stock_and_patched("qwen3_5")
    assert run(patched)[1]
    assert not run(before)[1]
    assert not run(build("qwen3_5"))[1]


@pytest.mark.parametrize("family", ["qwen4_moe", "t5", "gpt2"])
def test_idempotent_and_reversible(family):
    model = build(family)
    expected = logits(model, PROMPT)
    before, names, random_state = attributes(model), list(model.state_dict()), torch.get_rng_state()
    report = patch(model)
    once = attributes(model), run(model)[1]
    assert patch(model) == report
    assert (attributes(model), run(model)[1]) == once
    assert list(model.state_dict()) == names
    assert torch.equal(torch.get_rng_state(), random_state)

    unpatch(model)
    unpatch(model)
    assert attributes(model) == before
    actual, calls = run(model)
    assert torch.equal(actual, expected)
    assert not calls


def pickled(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_patched_and_independent(duplicate):
    stock, original = stock_and_patched("qwen3_5_moe")
    expected_calls = run(original)[1]
    clone = duplicate(original)
    unpatch(original)
    for parameter in original.parameters():
        parameter.data.zero_()
    actual, calls = run(clone)
    assert_same(actual, logits(stock, PROMPT))
    assert calls == expected_calls
    unpatch(clone)
    assert not run(clone)[1]


def test_a_dropped_model_is_freed_at_once():
    _, model = stock_and_patched("qwen3_5")
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_save_pretrained_writes_a_stock_checkpoint(tmp_path):
    stock, patched = stock_and_patched("qwen3_5")
    patched.save_pretrained(tmp_path / "patched")
    stock.save_pretrained(tmp_path / "stock")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "patched" / name).read_bytes() == (
            tmp_path / "stock" / name
        ).read_bytes()
    assert run(patched)[1]


def test_moves_between_devices_and_dtypes():
    stock, patched = stock_and_patched("qwen3_5")
    layer = copy.deepcopy(patched.model.layers[0]).to("meta")
    with native_calls() as calls:
        out = layer(torch.empty(2, 5, 32, device="meta"), position_embeddings=None)
    assert (out.shape, out.device.type, calls) == ((2, 5, 32), "meta", {})

    assert_same(logits(patched.double(), PROMPT).float(), logits(stock, PROMPT))
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(patched.generate(PROMPT, **options), stock.generate(PROMPT, **options))
    assert run(patched.float())[1]["gated_delta_rule"] == 1


def test_patching_before_the_weights_exist():
    stock = build("qwen3_5")
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        layer = type(stock.model.layers[0])(stock.config, 0)
        report = patch(layer)
    assert (len(report.replaced), report.left) == (5, ())
    layer.load_state_dict(stock.model.layers[0].state_dict(), assign=True)
    x = torch.randn(2, 5, 32)
    assert_same(layer(x, None), stock.model.layers[0](x, None))


def test_disabled_selects_the_composites():
    stock, patched = stock_and_patched("qwen3_5")
    with cpuops.disabled():
        actual, calls = run(patched)
    assert_same(actual, logits(stock, PROMPT))
    assert not calls


@pytest.mark.parametrize("hook_first", [True, False])
def test_every_hook_still_fires_and_steers(hook_first):
    def add_hooks(model):
        fired = []

        def steer(name):
            def hook(module, args, output):
                fired.append(name)
                return 0.9 * output if isinstance(output, torch.Tensor) else None

            return hook

        for name, module in model.named_modules():
            module.register_forward_hook(steer(name))
        return fired

    stock, patched = build("qwen3_5_moe"), build("qwen3_5_moe")
    if not hook_first:
        patch(patched)
    expected, actual = add_hooks(stock), add_hooks(patched)
    patch(patched)
    assert actual == []
    assert_same(logits(patched, PROMPT), logits(stock, PROMPT))
    assert actual == expected


def test_an_activation_swapped_in_later_is_used():
    stock, patched = stock_and_patched("llama")
    for model in (stock, patched):
        model.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    assert_same(logits(patched, PROMPT), logits(stock, PROMPT))


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("family", ["qwen3_5", "t5"])
def test_lora_adapters_act_and_learn(family, patch_first):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    def gradients(model):
        model(input_ids=PROMPT, labels=PROMPT, use_cache=False).loss.backward()
        return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}

    stock, patched = with_lora(build(family)), build(family)
    if patch_first:
        patch(patched)
    patched = with_lora(patched)
    if not patch_first:
        assert not patch(patched).left
    with native_calls() as calls:
        actual = gradients(patched)
    assert calls["silu_and_mul"] + calls["gelu_and_mul"] >= 2
    assert_same(actual, gradients(stock))


@pytest.mark.parametrize("patch_first", [True, False])
def test_weights_offloaded_by_accelerate(patch_first):
    accelerate = pytest.importorskip("accelerate")
    stock, model = build("qwen3_5"), build("qwen3_5")
    if patch_first:
        patch(model)
    accelerate.cpu_offload(model, execution_device=torch.device("cpu"))
    assert not patch(model).left
    actual, calls = run(model)
    assert_same(actual, logits(stock, PROMPT))
    assert set(calls) == {"gated_delta_rule", "causal_conv1d", "rms_norm", "silu_and_mul"}
    unpatch(model)
    actual, calls = run(model)
    assert torch.equal(actual, logits(stock, PROMPT))
    assert not calls


@pytest.mark.parametrize("way", ["cpu", "disk", "dispatch"])
def test_accelerate_offloads_a_packed_models_other_weights(way, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = build("llama", tie_word_embeddings=True)
    cpuops.quantize(model)
    expected = logits(model, PROMPT)
    if way == "dispatch":
        accelerate.dispatch_model(model, {"model": "disk", "lm_head": "cpu"}, offload_dir=tmp_path)
    elif way == "disk":
        accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    else:
        accelerate.cpu_offload(model, execution_device="cpu")
    assert model.model.norm.weight.is_meta and not model.lm_head.weight.is_meta
    assert_same(logits(model, PROMPT), expected)


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_compiles_to_one_graph_that_holds_the_kernels(family):
    stock, patched = stock_and_patched(family)
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=True)
    prompt, cache = tokens(1, 6), transformers.StaticCache(config=patched.config, max_cache_len=8)
    prefill = logits(compiled, prompt[:, :5], cache=cache)
    with native_calls() as calls:
        step = logits(compiled, prompt[:, 5:], cache=cache)
    assert_same(torch.cat([prefill, step], 1), logits(stock, prompt))
    assert calls["gated_delta_rule_update" if family == "qwen3_5" else "gelu_and_mul"]


def test_a_compiled_module_follows_patch_and_unpatch():
    mlp, x = build("llama").model.layers[0].mlp, torch.randn(3, 32)
    torch.compiler.reset()
    compiled = torch.compile(mlp, backend="eager", fullgraph=True)
    for change, count in ((unpatch, 0), (patch, 1), (unpatch, 0)):
        change(compiled)
        compiled(x)
        with native_calls() as calls:
            compiled(x)
        assert calls["silu_and_mul"] == count


def test_only_modules_are_accepted():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        patch("Qwen/Qwen3.5-0.8B")


class Clamped(torch.nn.Module):
    """An MLP that reads its limit from itself, its config or its activation."""

    limit = None

    def __init__(self):
        super().__init__()
        self.config = transformers.PreTrainedConfig(most=None)
        self.gate_proj, self.up_proj, self.down_proj = (torch.nn.Linear(8, 8) for _ in range(3))
        self.act = Swish()

    def forward(self, x):
        up, limit = self.up_proj(x), self.limit or self.config.most
        return self.down_proj(self.act(self.gate_proj(x)) * (up.clamp(max=limit) if limit else up))


class Swish(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = 1.0

    def forward(self, x):
        return x * (self.slope * x).sigmoid()


@pytest.mark.parametrize(("part", "name"), [("", "limit"), ("config", "most"), ("act", "slope")])
def test_a_setting_that_changes_after_patching_takes_effect(part, name):
    mlp, x = Clamped(), torch.randn(4, 8)
    patch(mlp)
    holder = getattr(mlp, part, mlp)
    for value, runs_kernel in ((0.1, False), (getattr(holder, name), True)):
        setattr(holder, name, value)
        with native_calls() as calls:
            assert_same(mlp(x), Clamped.forward(mlp, x))
        assert bool(calls) == runs_kernel


@pytest.mark.parametrize("duplicate", [copy.copy, torch.nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_runs_itself(duplicate):
    mlp, x = Clamped(), torch.randn(4, 8)
    patch(mlp)
    twin = duplicate(mlp)
    twin._modules = {**mlp._modules, "down_proj": torch.nn.Linear(8, 8)}
    with native_calls() as calls:
        for each in (mlp, twin):
            assert_same(each(x), Clamped.forward(each, x))
    assert calls["silu_and_mul"] == 2
