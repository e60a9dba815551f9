"""What `watch` caught: the verdict in words, and the scenario that shows it."""

import re
import shlex
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from lstmdbg.api import Debugger
from lstmdbg.commands.saving import Saver
from lstmdbg.commands.scenario_file import SUFFIX
from lstmdbg.commands.shell import Shell
from lstmdbg.commands.writing import write_file
from lstmdbg.errors import LstmdbgError
from lstmdbg.live.calls import finite
from lstmdbg.live.replaying import Replay
from lstmdbg.model.tensors import TENSORS
from lstmdbg.views.position import position_text, stop_lines
from lstmdbg.views.text import plain, visible
from lstmdbg.wording import listed

Origin = Literal["inside", "input", "state", "weights", "gradient", "loss", "elsewhere", "unreproduced", "condition"]

INPUT_GRADIENT, LOSS = "the gradient on its input", "the value that was checked"

_ARRIVED = "It arrived from outside the LSTM"
_VERDICTS: dict[Origin, str] = {
    "inside": "It was born inside the LSTM, at an op whose inputs were finite.",
    "input": f"{_ARRIVED}, in the input: look at the data and the layers before it.",
    "state": f"{_ARRIVED}, in the initial state.",
    "weights": f"{_ARRIVED}, in the weights: look at how they were loaded, clipped and updated.",
    "gradient": f"{_ARRIVED}, in the gradient from above. The LSTM's forward pass was finite: look at the loss, the "
    "targets and the layers after it. torch.autograd.detect_anomaly() names the op.",
    "loss": "It was born outside the LSTM, whose values were all finite: look at the loss, the targets and the layers "
    "after it.",
    "elsewhere": f"It is in {INPUT_GRADIENT}, but the replay of the LSTM stays finite: look at what "
    "else uses that input.",
    "unreproduced": "PyTorch has it in {}, but the replay stays finite, so the op is not known. PyTorch's kernels may "
    "round or add up differently, and a weight's gradient also takes in its other calls and uses.",
    "condition": "",
}
_ORIGIN_OF_TENSOR: dict[str, Origin] = {"x": "input", "h_prev": "state", "c_prev": "state"}
_ORIGIN_IF_FINITE: dict[str, Origin] = {LOSS: "loss", INPUT_GRADIENT: "elsewhere"}


@dataclass(frozen=True)
class Capture:
    module: str
    step: int
    origin: Origin
    report: str
    debugger: Debugger  # at the place
    path: Path | None = None  # of the scenario, unless it could not be written

    def open(self) -> None:
        """In the Textual debugger, with the report; returns when you quit it."""
        from lstmdbg.tui import run_tui

        run_tui(self.debugger.shell, [plain(self.report)])


def capture(replay: Replay, model: nn.Module, folder: Path) -> Capture:
    call, origin = replay.call, _origin(replay)
    what = "The condition holds in" if origin == "condition" else "A NaN or an infinity at"
    headline = f"{what} {call.name}, in step {call.step} (its call {call.number})."
    findings = _findings(replay, origin, model)
    try:
        path, last_line = _save(replay, headline, findings, folder)
        shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        ending = f"Open it with: lstmdbg replay {shlex.quote(str(shown))} --line {last_line}"
    except (LstmdbgError, OSError) as error:
        path, ending = None, f"It could not be saved: {error}"
    report = "\n".join([headline, *_place(replay), *findings, ending])
    return Capture(call.name, call.step, origin, report, replay.debugger, path)


def _origin(replay: Replay) -> Origin:
    birth = replay.stop.birth
    if replay.stop.reason == "breakpoint":
        return "condition"
    if birth is None:
        return _ORIGIN_IF_FINITE.get(replay.call.not_finite, "unreproduced")
    if not birth.origin or "does not fit" in birth.origin:  # autocast narrows the input inside the call
        return "inside"
    return "weights" if TENSORS[birth.tensor].kind == "parameter" else _ORIGIN_OF_TENSOR.get(birth.tensor, "gradient")


def _place(replay: Replay) -> list[str]:
    if replay.stop.reason == "end":
        return []
    where = position_text(replay.debugger.shell.session.timeline, replay.stop.position).removeprefix("iteration 0, ")
    return [*(line.plain for line in stop_lines(replay.stop)), f"  at {where}"]


def _findings(replay: Replay, origin: Origin, model: nn.Module) -> list[str]:
    call = replay.call
    lines = [_VERDICTS[origin].format(call.not_finite)]
    if origin != "condition":
        if poisoned := [name for name, parameter in model.named_parameters() if not finite(parameter)]:
            lines.append(f"Parameters that are not finite: {listed(poisoned)}.")
        if call.dtype == torch.float16 and call.gradients:
            lines.append('A GradScaler overflows on purpose now and then; nan="forward" lets that pass.')
    if not call.gradients:
        lines.append("The capture has no gradient from above, so the replay is forward only.")
    return [line for line in (*lines, *replay.caveats()) if line]


def _save(replay: Replay, headline: str, findings: list[str], folder: Path) -> tuple[Path, int]:
    """The findings are one `echo` at the end, since `replay --line` shows only that line's output."""
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{re.sub(r'[^A-Za-z0-9_.]+', '_', replay.call.name)[-100:]}-step{replay.call.step}"
    names = (folder / f"{stem}{f'-{n}' * (n > 1)}{SUFFIX}" for n in count(1))
    path = next(name for name in names if not name.exists())
    opening = Saver(path).text(Shell(replay.debugger.shell.inputs.settings)).splitlines()
    place = ", ".join(line.strip() for line in _place(replay))
    echo = "echo " + visible(" ".join([f"{place}.", *findings] if place else findings))
    lines = [*opening[:-1], f"# {visible(headline)}", opening[-1], *replay.setup, "continue", echo]
    write_file(path, "\n".join([*lines, ""]).encode(), overwrite=False)
    return path, len(lines)
