"""How far a loaded model is from another."""

import torch

from .tiny_models import PROMPT


@torch.no_grad()
def logits_of(model):
    return model(PROMPT).logits[0].float()


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())
