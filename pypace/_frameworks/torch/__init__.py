"""pypace on PyTorch tensors. `route` is the way in, and registers `torch.ops.pypace`."""
