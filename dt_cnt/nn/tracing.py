"""Whether a model is being turned into a graph."""

import torch


def being_traced() -> bool:
    """A graph would take whatever NumPy computes for a constant, so then nothing may use NumPy."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()
