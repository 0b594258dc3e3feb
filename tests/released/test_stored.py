"""What a release stored still opens, and computes what it did then."""

from pathlib import Path

import pytest
import torch

import torch_cpuops as cpuops
from tests.models.small_models import native_calls
from tests.released.subjects import SUBJECTS, results_of
from tests.support import assert_near, assert_same_bits

RECORDINGS = Path(__file__).with_name("recordings")
PACKING = [cpuops.pq2.pack, cpuops.packed.pack, cpuops.packed.experts.PackedStack]


def each_file(pattern):
    paths = sorted(RECORDINGS.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.name}")


def subject_of(path):
    return path.name.partition(".")[0]


def recorded(path, part):
    return torch.load(path.with_name(f"{subject_of(path)}.{part}.pt"))


def assert_computes_as_recorded(module, path):
    inputs, expected = recorded(path, "call")
    with native_calls() as calls:
        results = results_of(module, inputs)
    assert calls
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == wanted.dtype
        assert_near(result, wanted, 5e-3 if wanted.dtype == torch.float16 else 5e-5)


@each_file("*.pickle.pt")
def test_pickles(path):
    module = torch.load(path, weights_only=False)
    assert_computes_as_recorded(module, path)
    assert_same_bits(module.state_dict(), recorded(path, "state"))


@each_file("[A-Z]*.pickle.pt")
def test_layers_open_with_only_the_public_names_allowed(path, tmp_path):
    layers = [kind for kind in vars(cpuops).values() if isinstance(kind, type)]
    with torch.serialization.safe_globals([*layers, *PACKING]):
        torch.save(torch.load(path, weights_only=True), tmp_path / "again.pt")
        assert_computes_as_recorded(torch.load(tmp_path / "again.pt", weights_only=True), path)


@each_file("*.state.pt")
def test_state_dicts(path):
    build, _ = SUBJECTS[subject_of(path)]
    module = build()
    other_weights = {key: x.flip(0) if x.dim() else x for key, x in module.state_dict().items()}
    module.load_state_dict(other_weights)
    module.load_state_dict(torch.load(path))
    assert_computes_as_recorded(module, path)


@each_file("*.pt2")
def test_exported_programs(path):
    assert_computes_as_recorded(torch.export.load(path).module(), path)


@each_file("PQ2Linear.pickle.pt")
def test_the_int8_product_keeps_its_bits(isa, path):
    (x,), (expected,) = recorded(path, "call")
    result = torch.load(path, weights_only=False)(x)
    (assert_near if isa == "portable" else assert_same_bits)(result, expected)  # it has no FMA


@pytest.mark.parametrize(
    "name", ["e95d7c8/gguf_qwen3", "3d85b95/gguf_tiled", "3d85b95/quantized_llama"]
)
def test_a_pickled_model_gets_its_ties_and_saves(name, tmp_path):
    path = RECORDINGS / f"{name}.pickle.pt"
    model = torch.load(path, weights_only=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.get_expanded_tied_weights_keys() == {"lm_head.weight": "model.embed_tokens.weight"}
    with torch.device("meta"):
        assert model.num_parameters() == type(model)(model.config).num_parameters()
    model.save_pretrained(tmp_path)
    assert_computes_as_recorded(type(model).from_pretrained(tmp_path), path)


@pytest.mark.parametrize("release", ["e95d7c8", "3d85b95"])
def test_a_pickled_models_fused_layers_and_hook_give_way(release):
    model = torch.load(RECORDINGS / release / "gguf_qwen35.pickle.pt", weights_only=False)
    first, second = model.model.layers
    assert type(first.linear_attn.forward).__name__ == "DeltaNet"
    assert type(second.self_attn.forward).__name__ == "Replacement"
    assert not model.model._forward_pre_hooks
    tokens = torch.arange(3, 9)[None]
    with torch.no_grad():
        packed = model(tokens, cu_seq_lens_q=torch.tensor([0, 2, 6])).logits
        assert_near(packed[:, 2:], model(tokens[:, 2:]).logits, 5e-5)
        cpuops.transformers.fuse(model)
        expected = model(tokens).logits[:, -1].argmax(-1)
    assert model.generate(tokens, max_new_tokens=1, do_sample=False)[:, -1] == expected
