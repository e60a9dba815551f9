"""A call, run again on the engine: where it stops, and how far the replay can be trusted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from lstmdbg.api import Debugger
from lstmdbg.debugger.breakpoints import Stop
from lstmdbg.debugger.expressions.expression import Expression
from lstmdbg.debugger.view import SETTING_NAMES
from lstmdbg.errors import LstmdbgError
from lstmdbg.live.calls import Call, per_cell
from lstmdbg.live.modules import weights_of
from lstmdbg.model.tensors import TENSORS

_OUTSIDE_A_CALL = {"loss", "y_true", "iteration", "epoch", *SETTING_NAMES}
_DEPENDS_ON_THE_BATCH = ("out of bounds", "t goes from", "zero-size", "reshape", "broadcast")
_AGREEMENT = {torch.float64: 1e-8, torch.float32: 1e-3}  # otherwise, the half types'
_HALF_AGREEMENT = 0.05


@dataclass(frozen=True)
class Replay:
    call: Call
    debugger: Debugger
    setup: tuple[str, ...]  # the commands before `continue`

    @classmethod
    def of(cls, call: Call, when: str | None = None) -> "Replay":
        """Run to where the condition holds or, without one, to where a NaN is born."""
        return cls(call, *_run(call.settings(), when))

    @property
    def stop(self) -> Stop:
        return self.debugger.shell.session.stop

    def caveats(self) -> list[str]:
        call, found = self.call, []
        if call.lacks_dropout:
            found.append(
                f"The GPU dropped {call.dropout:.0%} of the values between layers, and does not tell which. The replay "
                "has no dropout: only layer 0's forward pass has PyTorch's numbers."
            )
        if call.dtype == torch.bfloat16:
            found.append("PyTorch computed in bfloat16 and the replay in float32, so they round differently.")
        if (gap := self._gap()) > _AGREEMENT.get(call.dtype, _HALF_AGREEMENT):
            found.append(f"The replay's final state differs from PyTorch's by up to {gap:.2g}.")
        return found

    def _gap(self) -> float:
        """Relative for large values, and over those that are finite on both sides."""
        session = self.debugger.shell.session
        cells = session.side_view(session.timeline, session.timeline.end).run.tape.cells
        ours = [np.stack([cell.h[-1].T for cell in cells]), np.stack([cell.c[-1].T for cell in cells])]
        gap = 0.0
        for mine, state in zip(ours, self.call.final, strict=True):
            theirs = per_cell(state).cpu().double().numpy()
            both = np.isfinite(mine) & np.isfinite(theirs)
            gap = max(gap, (abs(mine[both] - theirs[both]) / np.maximum(abs(theirs[both]), 1)).max(initial=0))
        return gap


def _run(settings: Mapping[str, Any], when: str | None) -> tuple[Debugger, tuple[str, ...]]:
    debugger = Debugger._without_notes(settings)
    setup = () if when is None else ("disable nan", f"break {when}")
    for command in (*setup, "continue"):
        debugger.shell.execute(command)
    return debugger, setup


def needs_gradients(when: str) -> bool:
    return any(TENSORS[name].op.startswith("d") for name in Expression(when).names.intersection(TENSORS))


def testable(when: str, lstms: Mapping[str, nn.LSTM]) -> set[str]:
    """The LSTMs that have what the condition names. It is tried on a blank step, so that a slip shows at once."""
    expression = Expression(when)
    if unseen := sorted(expression.names & _OUTSIDE_A_CALL) + ["history"] * ("history(" in when):
        raise LstmdbgError(f"when cannot use {unseen[0]}: it is tested on one call of the LSTM, apart from your loop")
    errors = {}
    for name, lstm in lstms.items():
        outputs = (lstm.proj_size or lstm.hidden_size) * (1 + lstm.bidirectional)
        data = {"x": np.zeros((1, 1, lstm.input_size)), "dy": np.zeros((1, 1, outputs))}
        try:
            error = _run({"weights": weights_of(lstm), "data": data}, when)[0].shell.session.stop.error
        except LstmdbgError as refusal:
            error = str(refusal)
        if error and not any(words in error for words in _DEPENDS_ON_THE_BATCH):
            errors[name] = error
    if len(errors) == len(lstms):
        raise LstmdbgError(f"when: {errors.popitem()[1]}")
    return lstms.keys() - errors.keys()
