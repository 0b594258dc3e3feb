"""A patched model learns as the stock one does."""

import pytest
import torch

from tests.models.small_models import FAMILIES, assert_same, native_calls, stock_and_patched, tokens


def loss_curve(model, steps=20):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=3e-3)
    losses = []
    for step in range(steps):
        batch = tokens(2, 70, seed=step % 2)
        loss = model(batch, labels=batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize("checkpointing", [None, "non-reentrant", "reentrant"])
def test_qwen3_5_follows_the_stock_loss_curve(checkpointing):
    stock, patched = stock_and_patched("qwen3_5")
    if checkpointing:
        patched.activation_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    expected = loss_curve(stock)
    assert expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(loss_curve(patched), expected, rtol=1e-4, atol=0)
    with native_calls() as calls:
        loss_curve(patched, steps=1)
    assert calls["gated_delta_rule"] >= (2 if checkpointing else 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_gradient_matches_stock(family):
    gradients = []
    for model in stock_and_patched(family):
        torch.manual_seed(0)  # the same dropout
        model.train()(tokens(2, 11), labels=tokens(2, 11), use_cache=False).loss.backward()
        gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert_same(gradients[1], gradients[0])
