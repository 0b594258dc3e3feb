"""The backend, `rewrite` and `explain` as their users call them."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torch_cpuops as cpuops
from tests.graph.compiling.harness import Interpreted, Wrapped, assert_agree
from tests.support import OpsCalled, run_python


def bert(**options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes, **options)
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    cpuops.quantize(model, activations="float")
    return model


def text(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(50, mask.shape), "attention_mask": mask}


def programs_run():
    return torch.ops.cpuops._program_totals()[0]


@torch.no_grad()
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_packed_encoder_is_one_program_for_every_shape():
    model = bert()
    torch.compiler.reset()
    options = {"backend": "cpuops", "dynamic": True, "options": {"skip_padding": True}}
    compiled = torch.compile(model, fullgraph=True, **options)
    for stance, inputs in (("default", text(7, 3, 5)), ("fail_on_recompile", text(2, 9))):
        before = programs_run()
        with torch.compiler.set_stance(stance):
            result = compiled(**inputs).last_hidden_state
        assert programs_run() == before + 1
        expected = model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        assert_agree(result, expected)


@pytest.mark.slow
def test_the_backend_is_found_with_no_import():
    program = """
import torch
function = lambda a, b: torch.nn.functional.silu(a) * b
compiled, (a, b) = torch.compile(function, backend="cpuops"), torch.randn(2, 3, 8)
compiled(a, b)
with torch.profiler.profile() as profile:
    torch.testing.assert_close(compiled(a, b), function(a, b))
assert "cpuops::silu_and_mul" in [event.name for event in profile.events()]
"""
    result = run_python("-c", program)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip_padding": 1}, "skip_padding must be True or False, got 1"),
        ({"skip_pading": True}, "options must be skip_padding or Inductor's, got skip_pading"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    torch.compiler.reset()
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="cpuops", options=options)(torch.ones(2))


def test_a_users_own_pass_still_runs_first():
    seen = []
    options = {"post_grad_custom_pre_pass": lambda graph: seen.append(str(graph))}
    report = cpuops.graph.explain(F.gelu, torch.ones(2, 4), options=options)
    assert "aten.erf" in seen[0] and [entry.op for entry in report.matched] == ["cpuops.gelu"]


def test_a_float_that_keeps_changing_stops_causing_graphs():
    class Annealed(nn.Module):
        def forward(self, x):
            return x * (x.square().mean(-1, keepdim=True) + self.annealed).rsqrt()

    model, x = Annealed(), torch.randn(3, 8)
    compiled, ran = Interpreted(model, dynamic=True), []
    for model.annealed in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6):
        assert_agree(compiled(x), model(x))
        ran.append(compiled.ran["rms_norm"])
    assert ran == [1, 1, 1, 0, 0, 0] and len(compiled.graphs) == 4


def test_a_rewritten_program_is_dynamic_differentiable_and_stored():
    model, inputs = bert(), text(7, 3, 5)
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(model, (), inputs, dynamic_shapes=dict.fromkeys(inputs, axes))
    before = str(exported.graph)
    torch.export.save(cpuops.graph.rewrite(exported), file := io.BytesIO())
    assert str(exported.graph) == before
    loaded, inputs = torch.export.load(file).module(), text(2, 9)
    with torch.no_grad(), OpsCalled() as called:
        result = loaded(**inputs).last_hidden_state
    assert_agree(result, model(**inputs).last_hidden_state)
    assert called.names.count("program") == 1 and "packed_linear" not in called.names

    name, direction = "encoder.layer.0.attention.self.query.bias", torch.randn(2, 9, 32)
    gradients = [
        torch.autograd.grad(each(**inputs).last_hidden_state, each.get_parameter(name), direction)
        for each in (loaded, model)
    ]
    assert_agree(*gradients, 1e-4)


def test_a_rewritten_program_keeps_its_writes_and_what_stops_gradients():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, 4))

        def forward(self, x):
            with torch.no_grad():
                self.total.copy_(F.gelu(self.total + x))
                scale = x.abs().amax(-1, keepdim=True)
            return F.silu(x).detach() * x.cos() / scale + F.gelu(x)

    model, x = Stateful(), torch.randn(2, 4, requires_grad=True)
    rewritten = cpuops.graph.rewrite(torch.export.export(copy.deepcopy(model), (x,))).module()
    for _ in range(2):
        results = rewritten(x), model(x)
        assert_agree(*results)
        assert_agree(*(torch.autograd.grad(result.sum(), x) for result in results))
        assert_agree(rewritten.total, model.total)


def test_a_rewritten_sequential_can_be_unflattened():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()), torch.randn(3, 8)
    exported = torch.export.export(model, (x,), preserve_module_call_signature=("1",))
    rewritten = cpuops.graph.rewrite(exported)
    assert exported.module_call_graph[2].signature is not None
    for module in (rewritten.module(), torch.export.unflatten(rewritten)):
        assert_agree(module(x), model(x))


def test_rewrite_takes_only_an_exported_program():
    with pytest.raises(TypeError, match=r"must come from torch\.export, got Wrapped"):
        cpuops.graph.rewrite(Wrapped(torch.sin))


@torch.no_grad()
def test_explain_says_what_matched_and_why_the_rest_did_not():
    class Parts(nn.Module):
        def forward(self, x, bias):
            shared = F.silu(x)
            across = x * (x.square().mean(-2, keepdim=True) + 1e-6).rsqrt()
            attended = F.scaled_dot_product_attention(x, x, x, bias)
            return shared, shared * across, F.silu(attended) * x[:, :1], F.gelu(x)

    report = cpuops.graph.explain(Parts(), torch.randn(2, 2, 3, 4), bias=torch.randn(3, 3))
    assert [entry[:2] for entry in report.matched] == [("cpuops.gelu", "none")]
    for line in (
        "div: its value is also used elsewhere (test_doors.py:",
        "mean: it works along another axis than a token's",
        "attention_for_cpu: its mask is no padding",
        "mul: it broadcasts an operand",
    ):
        assert line in str(report)
    steps = "6 Project, 4 Add, 3 Norm, 1 SelfAttend, 1 Activate"
    assert f"1 × cpuops.program: {steps}" in str(cpuops.graph.explain(bert(), **text(3, 2)))
