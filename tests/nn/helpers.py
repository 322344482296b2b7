import torch


def held_for_backward(function, *inputs):
    """Return the bytes that a call leaves in autograd's graph."""
    held = {}

    def count(x):
        held[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        function(*inputs)
    return sum(storage.nbytes() for storage in held.values())
