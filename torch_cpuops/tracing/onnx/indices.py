"""A lookup that fails in ONNX where ours do."""

import torch.nn.functional as F
from torch import Tensor


def rows_at(table: Tensor, indices: Tensor) -> Tensor:
    """ONNX would count a negative index from the end, so it is sent out of range instead."""
    rows = F.embedding(indices.long().where(indices >= 0, table.shape[0]), table.flatten(1))
    return rows.unflatten(-1, table.shape[1:])
