"""Finds the kernels in the ATen graphs of `torch.compile` and `torch.export`."""
