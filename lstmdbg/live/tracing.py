"""One run of a model, to see what its LSTMs get and which layers are wired straight to them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lstmdbg.errors import LstmdbgError
from lstmdbg.live.calls import SequenceLayout, arguments, per_cell
from lstmdbg.live.modules import Recurrent, after_every_call

_HEADS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": torch.clone,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "softmax": lambda z: z.softmax(-1),
}


class Seen(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@dataclass(frozen=True)
class Run:
    """An LSTM's sequence. All is (samples, time, units), or (cells, samples, units)."""

    x: Tensor
    y: Tensor
    initial: tuple[Tensor, ...]
    final: Tensor  # the top layer's h_n, its directions side by side
    layout: SequenceLayout
    batched: bool
    calls: int = 1  # that make it up

    @property
    def real(self) -> Tensor:
        steps, lengths = torch.arange(self.x.shape[1], device="cpu"), self.layout.lengths()
        return (steps >= 0).expand(self.x.shape[:2]) if lengths is None else steps < lengths[:, None]


class Head(NamedTuple):
    name: str
    readout: str
    activation: str | None  # None if more than an activation lies between it and the model's output
    batch_first: bool


class Trace:
    def __init__(self, model: nn.Module, args: Sequence[Any]) -> None:
        """It runs in evaluation mode, and leaves the modes, the buffers and the random generators as they were."""
        self._names = {each: name for name, each in model.named_modules()}
        self.seen: dict[nn.Module, list[Seen]] = defaultdict(list)
        modes = {each: each.training for each in self._names}
        try:
            with torch.no_grad(), torch.random.fork_rng(_gpus(model)), after_every_call(self._record):
                for each in modes:
                    each.training = False
                self._outputs = [each for each in tree_leaves(model(*args)) if isinstance(each, Tensor)]
        except Exception as error:
            raise LstmdbgError(
                f"the model fails on x ({type(error).__name__}: {error}); x is what the model takes, "
                "or a tuple of its arguments. For the LSTM's own input, pass the LSTM itself"
            ) from error
        finally:
            for each, mode in modes.items():
                each.training = mode

    def _record(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if module in self._names and isinstance(module, Recurrent | nn.Linear | nn.Embedding):
            self.seen[module].append(Seen(*tree_map_only(Tensor, torch.clone, (args, kwargs, result))))

    def run_of(self, name: str, lstm: Recurrent) -> Run:
        """The first call; of a cell, the first calls for as long as each goes on from the one before."""
        if not (calls := self.seen.get(lstm)):
            raise LstmdbgError(f"the model did not call {name} on this input")
        x, packing, initial = arguments(*calls[0].args, **calls[0].kwargs)
        if isinstance(lstm, nn.LSTM):
            layout, (y, (h_n, _)) = SequenceLayout(lstm.batch_first, packing), calls[0].result
            final = torch.cat(list(per_cell(h_n)[-1 - lstm.bidirectional :]), -1)
            x, y = map(layout.sequence, (x, arguments(y)[0]))
            return Run(x, y, tuple(map(per_cell, initial)), final, layout, h_n.dim() == 3)
        chain = [calls[0], *(after for _, after in takewhile(_goes_on, pairwise(calls)))]
        x = torch.stack([_rows(arguments(*call.args, **call.kwargs)[0]) for call in chain], 1)
        y = torch.stack([_rows(call.result[0]) for call in chain], 1)
        initial = tuple(_rows(state)[None] for state in initial)
        return Run(x, y, initial, y[:, -1], SequenceLayout(True), calls[0].result[0].dim() == 2, len(chain))

    def embedding(self, run: Run) -> tuple[str, Tensor] | None:
        """The one whose output is the LSTM's input, and its token ids."""
        for name, calls in self._calls_of(nn.Embedding).items():
            ids, vectors = _input(calls[0]), calls[0].result
            for batch_first in _layouts(vectors, run.x, run):
                return name, _as_sequence(ids[..., None], batch_first, run)[..., 0]
        return None

    def head(self, run: Run) -> Head | None:
        """The linear layer that takes the LSTM's output, unless it only begins the head."""
        heads = []
        for name, calls in self._calls_of(nn.Linear).items():
            if len({_input(call).shape for call in calls}) > 1:
                continue
            taken = torch.stack([_input(call) for call in calls]).squeeze(0)  # it may be called once for each step
            given = torch.stack([call.result for call in calls]).squeeze(0)
            activation = next((kind for kind, apply in _HEADS.items() if self._gives(apply(given))), None)
            ends = {"last": run.y[:, -1], "final": run.final}
            if run.layout.packing:  # where they agree by chance, `final` also suits other lengths
                ends = dict(reversed(ends.items()))
            heads += [Head(name, readout, activation, True) for readout, end in ends.items() if _same(taken, end)]
            heads += [Head(name, "all", activation, first) for first in _layouts(taken, run.y, run)]
        if len({head.name for head in heads}) != 1:
            return None
        return None if heads[0].activation is None and self._is_followed(heads[0].name) else heads[0]

    def _is_followed(self, name: str) -> bool:
        """Whether a linear layer that runs later fits this one's output, as in a deeper head."""
        linears = self._calls_of(nn.Linear)
        later = list(linears.values())[list(linears).index(name) + 1 :]
        return any(_input(calls[0]).shape[-1] == linears[name][0].result.shape[-1] for calls in later)

    def _gives(self, value: Tensor) -> bool:
        """Whether the model returns it, in either layout."""
        forms = [value, value.transpose(0, 1)] if value.dim() == 3 else [value]
        return any(_same(form, output) for form in forms for output in self._outputs)

    def _calls_of(self, kind: type[nn.Module]) -> Mapping[str, list[Seen]]:
        return {self._names[each]: calls for each, calls in self.seen.items() if type(each) is kind}


def feeds(below: Run, above: Run) -> bool:
    return below.y.shape == above.x.shape and _same(below.y, above.x)


def _gpus(model: nn.Module) -> list[torch.device]:
    return list({each.device for each in model.parameters() if each.is_cuda})


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _input(call: Seen) -> Tensor:
    return (*call.args, *call.kwargs.values())[0]


def _goes_on(pair: tuple[Seen, Seen]) -> bool:
    state = arguments(*pair[1].args, **pair[1].kwargs)[2]
    return bool(state) and all(map(_same, state, pair[0].result))


def _same(one: Tensor, other: Tensor) -> bool:
    """The same values in the same order, whatever the shapes."""
    if one.numel() != other.numel() or one.dtype != other.dtype:
        return False
    return torch.allclose(one.flatten(), other.flatten().to(one.device), rtol=0, atol=0, equal_nan=True)


def _as_sequence(tensor: Tensor, batch_first: bool, run: Run) -> Tensor:
    """It may be flattened, or padded beyond the longest sequence."""
    (samples, steps), width = run.x.shape[:2], tensor.shape[-1]
    if batch_first:
        return tensor.reshape(samples, -1, width)[:, :steps]
    return tensor.reshape(-1, samples, width)[:steps].transpose(0, 1)


def _layouts(tensor: Tensor, sequence: Tensor, run: Run) -> Iterator[bool]:
    """The values of `batch_first` with which the tensor is this sequence, at its real steps."""
    samples, steps, width = sequence.shape
    padded_steps, rest = divmod(tensor.numel(), samples * width)
    if tensor.shape[-1] != width or rest or padded_steps < steps or (padded_steps > steps and not run.layout.packing):
        return
    usual = run.layout.batch_first
    for batch_first in (usual, not usual):
        if _same(_as_sequence(tensor, batch_first, run)[run.real], sequence[run.real]):
            yield batch_first
