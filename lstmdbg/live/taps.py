"""Reading the gradients around one call as they pass, without adding to the graph or changing it."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lstmdbg.live.calls import Call, Gradient, finite


class Tap:
    """The call's graph owns it, so it dies when no backward pass can come any more."""

    def __init__(self, call: Call, x: Tensor, outputs: Sequence[Tensor], on_gradient: Callable[["Tap"], None]) -> None:
        self.call, self._on_gradient = call, on_gradient
        self._pass = -1
        hooks = ExitStack()
        for name, output in zip(("dy", "dh_n", "dc_n"), outputs, strict=True):
            # A change in place takes a view's own node out of the graph, but not its base's. A hook on a node comes
            # after the user's hooks on the tensor, and so sees the gradient as they leave it.
            base = output if output._base is None else output._base
            if base.grad_fn is not None:
                view = output.shape, output.stride(), output.storage_offset() - base.storage_offset()
                gradient = partial(Gradient, base_stride=base.stride(), view=view)
                hooks.enter_context(base.grad_fn.register_prehook(partial(self._take, name, base.output_nr, gradient)))
        if x.requires_grad:  # x may outlive the graph, so this hook must not hold the tap
            hooks.enter_context(x.register_hook(partial(_check_input_gradient, call)))  # type: ignore[no-untyped-call]
        self.remove = weakref.finalize(self, hooks.close)

    def _take(self, name: str, index: int, gradient: Callable[[Tensor], Gradient], arriving: Any) -> None:
        if self._pass != (now := torch._C._current_graph_task_id()):  # a retained graph can be gone through again
            self._pass, self.call.gradients = now, {}
            self._on_gradient(self)
        if arriving[index] is not None:
            self.call.gradients[name] = gradient(arriving[index].detach())


def _check_input_gradient(call: Call, gradient: Tensor | None) -> None:
    call.dx_is_finite = finite(gradient)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """It runs before `backward` returns, and so before the optimizer's step."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def graph_is_retained() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()
