"""One call of an LSTM, and the way from PyTorch's layouts to (samples, time, features)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence


@dataclass(frozen=True)
class SequenceLayout:
    batch_first: bool
    packing: tuple[Any, ...] = ()  # a PackedSequence without its data

    def sequence(self, tensor: Tensor) -> Tensor:
        """An input, an output or a gradient on one."""
        if self.packing:
            return pad_packed_sequence(PackedSequence(tensor, *self.packing), batch_first=True)[0]
        if tensor.dim() == 2:
            return tensor[None]
        return tensor if self.batch_first else tensor.transpose(0, 1)

    def lengths(self) -> Tensor | None:
        if not self.packing:
            return None
        batch_sizes, _, unsorted = self.packing
        lengths = (batch_sizes > torch.arange(int(batch_sizes[0]), device="cpu")[:, None]).sum(1)
        return lengths if unsorted is None else lengths[unsorted.cpu()]


def arguments(input: Any, hx: Any = None) -> tuple[Tensor, tuple[Any, ...], tuple[Tensor, ...]]:
    """Those of `nn.LSTM.forward`, as the input's values, its packing and the initial state."""
    x, *packing = input if isinstance(input, PackedSequence) else [input]
    return x, tuple(packing), () if hx is None else tuple(hx)


def per_cell(state: Tensor) -> Tensor:
    """(cells, samples, units), also where the input has no batch axis."""
    return state[:, None] if state.dim() == 2 else state


def has_values(output: Tensor) -> bool:
    """False where the call only serves to export the model or to find its shapes."""
    return not (output.is_meta or torch._C._is_tracing() or torch.compiler.is_exporting())


def copies(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    return tuple(tensor.detach().clone() for tensor in tensors)


def computing_dtype(output: Tensor) -> torch.dtype:
    """Under autocast the products are narrow, even where the output is not."""
    device = output.device.type
    narrowed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if narrowed and output.dtype == torch.float32 else output.dtype


def finite(*tensors: Tensor | None) -> bool:
    """A sum is the cheapest screen; only one that overflows needs the closer look."""
    present = [tensor.detach() for tensor in tensors if tensor is not None]
    total = sum(tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)) for tensor in present)
    return math.isfinite(total) or all(tensor.isfinite().all() for tensor in present)


class Gradient(NamedTuple):
    """From above, on the tensor that an output is a view of."""

    on_base: Tensor
    base_stride: tuple[int, ...]
    view: tuple[Any, ...]  # size, stride and offset

    def on_output(self) -> Tensor:
        laid_out = self.on_base.new_empty_strided(self.on_base.shape, self.base_stride)
        return laid_out.copy_(self.on_base).as_strided(*self.view)


@dataclass(eq=False)
class Call:
    """It holds copies in PyTorch's layout, on their device, and no part of the graph."""

    name: str
    number: int  # among this LSTM's calls
    step: int
    layout: SequenceLayout
    weights: dict[str, Tensor]
    x: Tensor
    initial: tuple[Tensor, ...]  # h0 and c0, if they were given
    final: tuple[Tensor, ...]  # h_n and c_n
    dtype: torch.dtype  # that it was computed in
    dropout: float  # as it acted in this call
    random_state: Tensor | None  # the CPU's, from which its dropout masks were drawn
    gradients: dict[str, Gradient] = field(default_factory=dict)  # dy, dh_n and dc_n
    dx_is_finite: bool = True
    not_finite: str = ""  # what PyTorch showed a NaN or an infinity in
    due: bool = False  # for a test of the condition

    @property
    def lacks_dropout(self) -> bool:
        return bool(self.dropout) and self.random_state is None

    def _dropout_masks(self, random_state: Tensor) -> Tensor:
        """Drawn again as PyTorch drew them: for one layer after the other, with time first."""
        cells, _, units = per_cell(self.final[0]).shape
        directions = 2 if "weight_ih_l0_reverse" in self.weights else 1
        positions = self.x.shape[:-1] if self.layout.packing else self.layout.sequence(self.x).shape[:2][::-1]
        ones, layout = (
            self.final[0].new_ones(*positions, directions * units),
            SequenceLayout(False, self.layout.packing),
        )
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(random_state)
            masks = [torch.dropout(ones, self.dropout, True) for _ in range(cells // directions - 1)]
        return torch.stack([layout.sequence(mask) for mask in masks])

    def settings(self) -> dict[str, Any]:
        """What opens this call in the debugger."""
        data = {"x": self.layout.sequence(self.x), "lengths": self.layout.lengths()}
        data |= zip(("h0", "c0"), map(per_cell, self.initial), strict=False)
        if self.random_state is not None:
            data["dropout_masks"] = self._dropout_masks(self.random_state)
        for name, gradient in self.gradients.items():
            data[name] = (self.layout.sequence if name == "dy" else per_cell)(gradient.on_output())
        return {
            "weights": {f"{self.name}.{key}": weight for key, weight in self.weights.items()},
            "data": data,
            "batch": per_cell(self.final[0]).shape[1],
            "dtype": "float32" if self.dtype == torch.bfloat16 else str(self.dtype).removeprefix("torch."),
        }
