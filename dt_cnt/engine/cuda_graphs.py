"""A model's forward and backward passes as two CUDA graphs.

A small model spends its time launching kernels, not running them. A graph launches all at once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from dt_cnt.errors import UserError
from dt_cnt.runtime.limits import ran_out

WARM_UPS = 2  # cuDNN and torch.compile choose their kernels in these


class Graphs:
    """Record `call(*args, **kwargs)`, which runs `model`. Later calls must have the same shapes."""

    def __init__(
        self, call: Callable[..., Tensor], model: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        # A graph reads and writes fixed addresses. Cloning also makes overlapping views dense.
        args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
        self._inputs = tree_leaves((args, kwargs))
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # Neither the random stream nor BatchNorm's averages may show that recording happened.
        with torch.random.fork_rng([stream.device]), torch.cuda.stream(stream):
            for _ in range(WARM_UPS):
                call(*args, **kwargs).sum().backward()
                model.zero_grad()
            try:
                self._record(lambda: call(*args, **kwargs), stream)
            except RuntimeError as error:
                if ran_out(error):
                    raise
                raise UserError(
                    "This model cannot be recorded as a CUDA graph, perhaps because it reads a "
                    f"value on the host: {str(error).splitlines()[0]}. Unset train.cuda_graphs."
                ) from None
        torch.cuda.current_stream().wait_stream(stream)
        self._gradients = [(p, p.grad) for p in model.parameters()]
        model.zero_grad()
        for buffer, before in buffers:
            buffer.copy_(before)

    def _record(self, call: Callable[[], Tensor], stream: torch.cuda.Stream) -> None:
        # Other threads may go on pinning batches meanwhile.
        options: dict[str, Any] = {"stream": stream, "capture_error_mode": "thread_local"}
        with torch.cuda.graph(self._forward, **options):
            output = call()
        self._output, self._output_gradient = output.detach(), torch.zeros_like(output)
        with torch.cuda.graph(self._backward, self._forward.pool(), **options):
            output.backward(self._output_gradient)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the output. A backward pass through it sets the model's gradients."""
        for fixed, new in zip(self._inputs, tree_leaves((args, kwargs)), strict=True):
            if isinstance(fixed, Tensor):
                fixed.copy_(new)
        self._forward.replay()
        output = self._output.detach().requires_grad_()
        output.register_hook(self._set_gradients)
        return output

    def _set_gradients(self, output_gradient: Tensor) -> None:
        self._output_gradient.copy_(output_gradient)
        self._backward.replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
