"""`torch_cpuops.fla`, against the float64 oracles and the two libraries' definitions."""

import inspect

import pytest
import torch

from tests import oracles
from tests.support import OpsCalled, assert_gradients_near, assert_near, delta_inputs, delta_state
from torch_cpuops import fla

GDN = [fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule]
KDA = [fla.chunk_kda, fla.fused_recurrent_kda]
each_rule = pytest.mark.parametrize("rule", GDN + KDA)

# What fla-core 0.6.2 and causal-conv1d 1.7.0 take by position.
POSITIONS = {
    "chunk_gated_delta_rule": """q k v g beta scale initial_state output_final_state
        use_qk_l2norm_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first cu_seqlens
        cu_seqlens_cpu chunk_indices cp_context return_intermediate_states disable_recompute
        use_graph max_num_seqs""",
    "fused_recurrent_gated_delta_rule": """q k v g gk gv beta scale initial_state output_final_state
        use_qk_l2norm_in_kernel use_gate_in_kernel A_log dt_bias use_beta_sigmoid_in_kernel
        allow_neg_eigval state_v_first cu_seqlens""",
    "chunk_kda": """q k v g beta scale initial_state output_final_state use_qk_l2norm_in_kernel
        use_gate_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval safe_gate lower_bound
        disable_recompute return_intermediate_states state_v_first cu_seqlens cu_seqlens_cpu
        cp_context use_graph max_num_seqs""",
    "fused_recurrent_kda": """q k v g beta A_log dt_bias scale initial_state output_final_state
        use_qk_l2norm_in_kernel use_gate_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval
        lower_bound state_v_first cu_seqlens""",
    "causal_conv1d_fn": """x weight bias seq_idx initial_states return_final_states final_states_out
        activation""",
    "causal_conv1d_update": "x conv_state weight bias activation cache_seqlens conv_state_indices",
}


@pytest.mark.parametrize("name", fla.__all__)
def test_the_order_of_arguments(name):
    parameters = inspect.signature(getattr(fla, name)).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == POSITIONS[name].split()


def inputs_for(rule, **sizes):
    tensors = delta_inputs(sizes=(8, 12), per_channel=rule in KDA, **sizes)
    return dict(zip(["q", "k", "v", "g", "beta"], tensors, strict=True))


@each_rule
def test_the_defaults(rule):
    inputs = inputs_for(rule, batch=2)
    with OpsCalled() as called:
        out, state = rule(**inputs)
    assert called.names == ["gated_delta_rule"]
    assert state is None
    assert_near(out, oracles.gated_delta_rule(**inputs)[0])


@pytest.mark.parametrize(
    ("rule", "lower_bound"), [(r, None) for r in GDN + KDA] + [(r, -3.0) for r in KDA]
)
def test_the_call_that_its_layers_make(rule, lower_bound):
    q, k, v, g, beta = inputs_for(rule).values()
    cu_seqlens = torch.tensor([0, 3, 3, 20])
    options = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": cu_seqlens, "scale": 0.7}
    bounded = {"lower_bound": lower_bound} if rule in KDA else {}
    allow_neg_eigval = lower_bound is None

    def ours(q, k, v, g, beta, A_log, dt_bias, state):
        return rule(
            q=q,
            k=k,
            v=v,
            g=g,
            beta=beta,
            A_log=A_log,
            dt_bias=dt_bias,
            initial_state=state,
            output_final_state=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=allow_neg_eigval,
            state_v_first=True,
            **options,
            **bounded,
        )

    def oracle(*inputs):
        q, k, v, g, beta, A_log, dt_bias, state = (x.double() for x in inputs)
        rate = A_log.exp()[:, None] if rule in KDA else A_log.exp()
        g = g + dt_bias.view(g.shape[2:])
        g = lower_bound / (1 + (-rate * g).exp()) if lower_bound else -rate * g.exp().log1p()
        beta = (1 + allow_neg_eigval) / (1 + (-beta).exp())
        out, state = oracles.gated_delta_rule(q, k, v, g, beta, initial_state=state.mT, **options)
        return out, state.mT

    state = torch.randn(3, 4, 12, 8)
    inputs = (q, k, v, 9 * g, beta - 1, torch.randn(4) - 1, torch.randn(g[0, 0].numel()), state)
    for result, expected in zip(ours(*inputs), oracle(*inputs), strict=True):
        assert result.is_contiguous()
        assert_near(result, expected)
    assert_gradients_near(ours, oracle, *inputs)


@each_rule
def test_half_precision(rule):
    inputs = inputs_for(rule, dtype=torch.float16)
    inputs["v"] = inputs["v"].float()
    initial = delta_state(inputs.values()).bfloat16()
    out, state = rule(**inputs, initial_state=initial, output_final_state=True)
    assert out.dtype == inputs["q" if "chunk" in rule.__name__ else "v"].dtype
    assert state.dtype == torch.float32
    expected = oracles.gated_delta_rule(**inputs, initial_state=initial)
    assert_near(out, expected[0])
    assert_near(state, expected[1])


@pytest.mark.parametrize("rule", KDA)
def test_a_gate_needs_no_parameters(rule):
    inputs = inputs_for(rule)
    expected, _ = oracles.gated_delta_rule(**inputs | {"g": -inputs["g"].exp().log1p()})
    assert_near(rule(**inputs, use_gate_in_kernel=True)[0], expected)


def test_absent_and_added_gates():
    q, k, v, g, beta = delta_inputs()
    gk, zero, one = -torch.rand(1, 20, 4, 16), 0 * g, torch.ones_like(beta)
    chunk, recurrent = GDN
    for (out, _), gates in [
        (chunk(q, k, v, None, beta), (zero, beta)),
        (chunk(q, k, v, g, beta, A_log=torch.ones(4), chunk_size=32, use_cache=True), (g, beta)),
        (recurrent(q, k, v), (zero, one)),
        (recurrent(q, k, v, gk=gk), (gk, one)),
        (recurrent(q, k, v, g, gk, None, beta), (g[..., None] + gk, beta)),
    ]:
        assert_near(out, oracles.gated_delta_rule(q, k, v, *gates)[0])


@each_rule
def test_the_old_name_of_state_v_first(rule):
    inputs = inputs_for(rule)
    _, state = rule(**inputs, output_final_state=True, transpose_state_layout=True)
    assert_near(state, oracles.gated_delta_rule(**inputs)[1].mT)


@pytest.mark.parametrize(
    ("rules", "options", "error", "message"),
    [
        ([GDN[0], KDA[0]], {"cp_context": object()}, NotImplementedError, "cp_context"),
        ([GDN[0], KDA[0]], {"return_intermediate_states": True}, NotImplementedError, "return_int"),
        ([GDN[0], *KDA], {"head_first": True}, NotImplementedError, "head_first"),
        ([GDN[1]], {"gv": torch.zeros(1, 20, 4, 12)}, NotImplementedError, "gv"),
        ([GDN[1]], {"gk": torch.zeros(1, 20, 4, 1)}, ValueError, "gk must have shape"),
        ([GDN[1]], {"inplace_final_state": True}, TypeError, "inplace_final_state"),
        (GDN + KDA, {"beta": torch.ones(1, 20, 4, 12)}, NotImplementedError, "beta"),
        (GDN + KDA, {"allow_neg_eigval": True}, ValueError, "use_beta_sigmoid_in_kernel"),
        (GDN + KDA, {"use_gate_in_kernel": True, "A_log": torch.ones(1)}, ValueError, "4 elements"),
        (GDN, {"use_gate_in_kernel": True}, ValueError, "A_log"),
        (GDN, {"g": torch.zeros(1, 20, 4, 8)}, ValueError, "g must have shape"),
        (KDA, {"g": torch.zeros(1, 20, 4)}, ValueError, "g must have shape"),
        ([KDA[0]], {"use_gate_in_kernel": True, "safe_gate": True}, ValueError, "lower_bound"),
        (GDN, {"state_v_first": True, "transpose_state_layout": False}, ValueError, "not both"),
        (
            GDN + KDA,
            {"state_v_first": True, "initial_state": torch.zeros(1, 4, 8, 12)},
            ValueError,
            r"\[N, HV, V, K\] = \[1, 4, 12, 8\]",
        ),
    ],
)
def test_refusals(rules, options, error, message):
    for rule in rules:
        with pytest.raises(error, match=message):
            rule(**inputs_for(rule) | options)


def test_convolution_with_states():
    x, weight, bias, initial = map(torch.randn, [(2, 6, 9), (6, 4), (6,), (2, 6, 3)])
    assert_near(fla.causal_conv1d_fn(x, weight), oracles.causal_conv1d(x, weight)[0])
    expected = oracles.causal_conv1d(x, weight, bias, "silu", initial)
    for given in (None, initial):
        out, final = fla.causal_conv1d_fn(x, weight, bias, None, initial, True, given, "swish")
        assert_near(out, expected[0])
        assert_near(final, expected[1])
    assert final is initial


SEQ_IDX = torch.tensor([[0, 0, 0, 0, 0, 1, 2, 2, 2], [2, 2, 5, 5, -1, 7, 7, -1, -1]]).int()


@pytest.mark.parametrize("width", [1, 2, 4])
@pytest.mark.parametrize("has_states", [False, True])
def test_seq_idx(width, has_states):
    def ours(x, weight, bias, states):
        states = states if has_states else None
        return fla.causal_conv1d_fn(x, weight, bias, SEQ_IDX, states, activation="silu")

    def oracle(x, weight, bias, states):
        out = torch.zeros(x.shape, dtype=torch.float64)
        for row, numbers in enumerate(SEQ_IDX):
            for number in numbers[numbers >= 0].unique():
                own = numbers == number
                state = states[row, None] if has_states and own[0] else None
                part = x[row, None][:, :, own]
                out[row, :, own] = oracles.causal_conv1d(part, weight, bias, "silu", state)[0][0]
        return out

    inputs = [torch.randn(2, 9, 6).mT, *map(torch.randn, [(6, width), (6,), (2, 6, width - 1)])]
    with OpsCalled() as called:
        assert_near(ours(*inputs), oracle(*inputs))
    assert called.names == ["causal_conv1d"]
    assert_gradients_near(ours, oracle, *inputs)


@pytest.mark.parametrize("shape", [(0, 6, 9), (2, 6, 0)])
def test_seq_idx_of_nothing(shape):
    x, states = torch.randn(shape), torch.randn(shape[0], 6, 3)
    seq_idx = SEQ_IDX[: shape[0], : shape[2]]
    assert fla.causal_conv1d_fn(x, torch.randn(6, 4), None, seq_idx, states).shape == shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_idx": torch.tensor([[0, 0, 1, -1, 0]])}, "must not return to a sequence"),
        ({"seq_idx": torch.zeros(5).int()}, "seq_idx must have shape"),
        ({"seq_idx": torch.zeros(1, 5).int(), "return_final_states": True}, "with seq_idx"),
        (
            {"return_final_states": True, "final_states_out": torch.ones(2, 6, 3)},
            "final_states_out",
        ),
    ],
)
def test_refusals_of_the_convolution(options, message):
    with pytest.raises(ValueError, match=message):
        fla.causal_conv1d_fn(torch.randn(1, 6, 5), torch.randn(6, 4), **options)


@pytest.mark.parametrize("indices", [None, [3, -1, 0]])
@pytest.mark.parametrize("positions", [None, [0, 4, 13]])
@pytest.mark.parametrize("shape", [(3, 6), (3, 6, 2), (3, 6, 7)])
def test_update(shape, positions, indices):
    x, weight, bias = map(torch.randn, [shape, (6, 4), (6,)])
    pool = torch.randn(4 if indices else 3, 6, 5)
    expected, expected_pool = torch.zeros(shape, dtype=torch.float64), pool.clone()
    for row, slot in enumerate(indices or range(3)):
        if slot < 0:
            continue
        at = positions[row] if positions else 0
        tokens, state = x[row].view(1, 6, -1), pool[slot, None].roll(-at, 2)
        out, state = oracles.causal_conv1d(tokens, weight, bias, "silu", state)
        expected[row] = out.reshape(shape[1:])
        expected_pool[slot] = state[0].roll(at + tokens.shape[2] if positions else 0, 1)

    options = [
        None if given is None else torch.tensor(given).int() for given in (positions, indices)
    ]
    assert_near(fla.causal_conv1d_update(x, pool, weight, bias, "silu", *options), expected)
    assert torch.equal(pool, expected_pool)


def test_update_needs_no_no_grad_until_a_backward_pass():
    x, state, weight = torch.randn(2, 6), torch.randn(2, 6, 3), torch.randn(6, 4).requires_grad_()
    expected, expected_state = oracles.causal_conv1d(x[..., None], weight, None, None, state)
    out = fla.causal_conv1d_update(x, state, weight)
    assert_near(out, expected[..., 0])
    assert_near(state, expected_state)
    with pytest.raises(RuntimeError, match="gives no gradients"):
        out.sum().backward()


def test_a_refused_update_writes_nothing():
    pool, positions = torch.ones(3, 6, 4), torch.tensor([1, 2])
    x, weight = torch.randn(2, 6), torch.randn(6, 4)
    with pytest.raises(IndexError, match="state_indices"):
        fla.causal_conv1d_update(x, pool, weight, None, None, positions, torch.tensor([0, 3]))
    with pytest.raises(ValueError, match="conv_state must have shape"):
        fla.causal_conv1d_update(x, pool, weight, cache_seqlens=positions)
    assert (pool == 1).all()


def test_one_graph_under_torch_compile():
    def layer(x, weight, seq_idx, inputs):
        mixed = fla.causal_conv1d_fn(x, weight, seq_idx=seq_idx)
        return mixed, *fla.chunk_kda(**inputs, output_final_state=True, state_v_first=True)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x, weight, inputs = torch.randn(2, 6, 9), torch.randn(6, 4), inputs_for(fla.chunk_kda)
    arguments = (x, weight, SEQ_IDX, inputs)
    torch.testing.assert_close(compiled(*arguments), layer(*arguments))
    with pytest.raises(RuntimeError, match="must not return"):
        compiled(x, weight, torch.arange(18).view(2, 9).int() % 2, inputs)
