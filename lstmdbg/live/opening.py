"""A PyTorch module and its input, as a Debugger."""

import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lstmdbg.api import Debugger
from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.arrays import real_array
from lstmdbg.formats.load import explained_by
from lstmdbg.formats.source import Report, refuse
from lstmdbg.formats.weights.choosing import choose
from lstmdbg.formats.weights.loaded import DEFAULTS_ASSUMED, HEAD_ASSUMED
from lstmdbg.live.calls import SequenceLayout, arguments
from lstmdbg.live.modules import Recurrent, find_lstms, weights_of
from lstmdbg.live.tracing import Run, Trace, feeds
from lstmdbg.views.consoles import show_notices
from lstmdbg.views.text import WARN, line
from lstmdbg.wording import counted, listed


def from_torch(model: nn.Module, /, x: Any = None, targets: Any = None, *, hx: Any = None, **settings: Any) -> Debugger:
    """Open a copy of an nn.LSTM, an nn.LSTMCell or a model that holds one, with any of the debugger's settings.

    `x` is what the model takes, or a tuple of its arguments; `targets` are laid out like its output. A model is run
    once, to see what its LSTM gets. A data file as `x` goes to the LSTM as it is. `hx` is the initial (h, c).
    """
    lstms, _ = find_lstms(model, nn.LSTM, nn.LSTMCell)
    refuse(settings, ["weights", "data"], "the model has the weights, and x is the data")
    report = Report()
    if hx is not None:
        if not isinstance(hx, tuple | list) or len(hx) != 2:
            raise LstmdbgError("hx is the pair (h0, c0)")
        settings = {"h0": hx[0], "c0": hx[1], **settings}
    if x is None or isinstance(x, str | os.PathLike):
        found = {"weights": model.state_dict(), "data": x, "targets": targets}
    else:
        stack = {name: lstms[name] for name in choose(settings.pop("module", None), lstms)}
        found = _traced(model, stack, _model_arguments(model, x), targets, settings, report)
    with explained_by(report):
        debugger = Debugger._without_notes(found | settings)
    session = debugger.shell.session
    notes = (*(note for note in session.problem.notes if note != DEFAULTS_ASSUMED), *report.notes)
    session.problem = replace(session.problem, notes=notes)
    warnings = [note for note in notes if note.kind == "left out" or note == HEAD_ASSUMED]
    show_notices(line((f"{note.kind}: ", WARN), note.text) for note in warnings)
    return debugger


def _model_arguments(model: nn.Module, x: Any) -> tuple[Any, ...]:
    first, *rest = x if type(x) is tuple and x else [x]
    if isinstance(first, np.ndarray | list):
        like, first = next(model.parameters()), torch.from_numpy(np.array(real_array(first, "x")))
        is_values = first.is_floating_point() or isinstance(model, Recurrent)
        first = first.to(like.device, like.dtype if is_values else None)
    return first, *rest


class _Unrolled(nn.Module):
    """A bare cell, over (samples, time, features)."""

    def __init__(self, cell: nn.LSTMCell) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor, state: Any = None) -> None:
        for step in x.unbind(1) if x.dim() == 3 else [x]:
            state = self.cell(step, state)


def _traced(
    model: nn.Module,
    stack: Mapping[str, Recurrent],
    args: tuple[Any, ...],
    targets: Any,
    settings: Mapping[str, Any],
    report: Report,
) -> dict[str, Any]:
    trace = Trace(_Unrolled(model) if isinstance(model, nn.LSTMCell) else model, args)
    runs = {name: trace.run_of(name, lstm) for name, lstm in stack.items()}
    for below, above in pairwise(runs):
        if not feeds(runs[below], runs[above]):
            raise LstmdbgError(f"{below} does not feed {above} directly, so they are no stack; choose one with module")
    for name, run in runs.items():
        if (calls := len(trace.seen[stack[name]])) > run.calls:
            report.left_out(f"the later {counted(calls - run.calls, 'call')} of {name}")
    bottom, top = next(iter(runs.values())), next(reversed(runs.values()))

    embedding, head = trace.embedding(bottom), trace.head(top)
    data = {"x": embedding[1] if embedding else bottom.x, "lengths": bottom.layout.lengths(), **_initial(runs, stack)}
    names = [*([embedding[0]] if embedding else []), *stack, *([head.name] if head else [])]
    parts = {name: stack.get(name) or model.get_submodule(name) for name in names}
    weights = {f"{name}.{key}": value for name, part in parts.items() for key, value in _weights(part).items()}
    found = {"weights": weights, "module": ",".join(names), "data": data, "batch": len(bottom.x)}
    if head:
        found |= {"readout": head.readout}
        if head.activation != "linear":
            found["head"] = head.activation
        if head.activation is None:
            report.left_out(f"what the model does after {head.name}: y_pred is that layer's output")
    elif not isinstance(model, Recurrent):
        report.left_out("the head, as it is not a single linear layer that takes the LSTM's output as it is")
    if targets is not None:
        batch_first = head.batch_first if head else top.layout.batch_first
        found["targets"] = _targets(targets, top, batch_first, settings.get("readout", found.get("readout")))
    if "dropout" not in settings:
        found["dropout"] = _dropout(stack, report)
    _note_differences(model, parts, targets is not None, report)
    return found


def _weights(part: nn.Module) -> dict[str, Tensor]:
    if isinstance(part, Recurrent):
        return weights_of(part)
    return {key: value for key in ("weight", "bias") if (value := getattr(part, key, None)) is not None}


def _initial(runs: Mapping[str, Run], stack: Mapping[str, Recurrent]) -> dict[str, list[Tensor]]:
    if not any(run.initial for run in runs.values()):
        return {}
    states: dict[str, list[Tensor]] = {"h0": [], "c0": []}
    for name, run in runs.items():
        lstm = stack[name]
        cells = lstm.num_layers * (1 + lstm.bidirectional) if isinstance(lstm, nn.LSTM) else 1
        widths = getattr(lstm, "proj_size", 0) or lstm.hidden_size, lstm.hidden_size
        given = run.initial or [run.x.new_zeros(cells, len(run.x), width) for width in widths]
        for parts, state in zip(states.values(), given, strict=True):
            parts += state
    return states


def _targets(targets: Any, run: Run, batch_first: bool, readout: str | None) -> Any:
    """With the samples first, and no longer than the longest sequence."""
    if isinstance(targets, PackedSequence):
        values, packing, _ = arguments(targets)
        return SequenceLayout(True, packing).sequence(values)
    y, (samples, steps) = real_array(targets, "targets"), run.x.shape[:2]
    if not run.batched:
        return y[None]
    if y.ndim < 2 or readout not in (None, "all"):
        return y
    turned = y if batch_first else y.swapaxes(0, 1)
    if readout is None and y.ndim == 2 and turned.shape != (samples, steps):
        return y
    return turned[:, :steps] if run.layout.packing else turned


def _dropout(stack: Mapping[str, Recurrent], report: Report) -> float | None:
    deep = [lstm for lstm in stack.values() if isinstance(lstm, nn.LSTM) and lstm.num_layers > 1 and lstm.dropout]
    if not (active := [lstm.dropout for lstm in deep if lstm.training]):
        return None
    if len(stack) > 1:
        report.left_out("dropout, as it acts between only some of these layers")
        return None
    report.left_out(f"PyTorch's dropout masks: dropout={active[0]:g} draws its own; dropout=0 matches model.eval()")
    return active[0]


def _note_differences(model: nn.Module, parts: Mapping[str, nn.Module], trains: bool, report: Report) -> None:
    kept = {each for part in parts.values() for each in part.modules()}
    others = [
        name
        for name, each in model.named_modules()
        if name and each not in kept and (not any(each.children()) or any(True for _ in each.parameters(False)))
    ]
    others += [name for name, _ in model.named_parameters(recurse=False) if model not in kept]
    if others:
        report.left_out(f"{listed(others)}; any before the LSTM ran once, in evaluation mode, to give its input")
    if not trains:
        return
    named = [(f"{name}.{key}", each) for name, part in parts.items() for key, each in part.named_parameters()]
    if frozen := [name for name, each in named if not each.requires_grad]:
        report.left_out(f"the freezing of {listed(frozen)}: here they train, unless you pin them")
    if len({id(each) for _, each in named}) < len(named):
        report.left_out("the tying of weights: here each copy trains by itself")
    for name, part in parts.items():
        if isinstance(part, nn.Embedding) and part.padding_idx is not None:
            report.left_out(f"padding_idx of {name}: here that row trains, unless its steps are masked")
