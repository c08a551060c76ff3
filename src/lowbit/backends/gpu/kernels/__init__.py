"""The Triton kernels. None checks its bounds: the callers validate shapes, token ids and positions."""
