"""`save` and `export`: the only ways for a user or a scenario to write a file."""

import re
from pathlib import Path

from lstmdbg.commands.journal import journal_folder
from lstmdbg.commands.registry import command
from lstmdbg.commands.result import Result
from lstmdbg.commands.saving import Saver
from lstmdbg.commands.scenario_file import SUFFIX
from lstmdbg.commands.shell import Shell
from lstmdbg.commands.writing import numpy_file, refuse_to_overwrite, write_file
from lstmdbg.debugger.expressions.functions import as_array
from lstmdbg.errors import LstmdbgError
from lstmdbg.formats import export as exporters
from lstmdbg.limits import format_bytes
from lstmdbg.model import access
from lstmdbg.model.tensors import TENSORS
from lstmdbg.views.text import plain
from lstmdbg.wording import listed

_FORCE = re.compile(r"(?:^|\s)--force(?=\s|$)")
_ENDS_IN_PATH = re.compile(r"""(?:(.*?)(?:\s+to)?\s+)??('[^']*'|"[^"]*"|\S+)""")
_MODEL_WRITERS = {".safetensors": exporters.to_safetensors, ".onnx": exporters.to_onnx}


def _take_force(text: str) -> tuple[str, bool]:
    rest, count = _FORCE.subn("", text)
    return rest.strip(), count > 0


def _written(path: Path, content: bytes, force: bool, *notices: str) -> Result:
    write_file(path, content, force)
    return Result(
        plain(f"Wrote {path} ({format_bytes(len(content))})."), {"path": str(path)}, tuple(map(plain, notices))
    )


@command("Script", "save", "FILE [--force]", "path")
def save(shell: Shell, text: str) -> Result:
    """Write a scenario that brings back the settings, edits, branches, breakpoints and position.

    Arrays that were given from Python go beside it. It records a checksum of each input file.
    """
    name, force = _take_force(text)
    path = shell.path(name)
    if path.is_dir():
        raise LstmdbgError(f"{path} is a folder; name a file")
    if path.suffix != SUFFIX:
        path = path.with_name(path.name + SUFFIX)
    if not force:
        refuse_to_overwrite(path)
    return _written(path, Saver(path, adopt_from=journal_folder()).text(shell).encode(), force)


def _not_carried(shell: Shell) -> list[str]:
    view = shell.session.view()
    lost = exporters.not_carried(view.engine.network, view.engine.dataset)
    lost += ["the scaling of the columns"] * (shell.inputs.settings.get("scale", "none") != "none")
    lost += ["the state that stateful passes on"] * view.timeline.training_at(view.position).stateful
    pinned = (pin.name for pin in view.timeline.pins_at(view.position))
    return lost + [f"the pin on {name}" for name in pinned if TENSORS[name].kind in ("frame", "once")]


@command("Script", "export", "EXPR FILE.npy | FILE.safetensors | FILE.onnx [--force]", "expression")
def export(shell: Shell, text: str) -> Result:
    """Write a value as .npy, or the model as it is at the cursor, with its edited weights, for PyTorch or ONNX."""
    rest, force = _take_force(text)
    match = _ENDS_IN_PATH.fullmatch(rest)
    expression, path = (match[1], shell.path(match[2])) if match else (None, Path())
    suffix = path.suffix.lower()
    if suffix == ".npy" and expression:
        return _written(path, numpy_file(as_array(shell.eval(expression)))[1], force)
    if suffix in _MODEL_WRITERS and expression in (None, "model"):
        view = shell.session.view()
        network = access.vector(view.run, "parameter", view.position.op).as_network()
        notices = exporters.pytorch_notices(network) if suffix == ".safetensors" else []
        if suffix == ".onnx" and view.engine.dtype == "float64":
            notices.append("ONNX Runtime has no float64 LSTM, so the weights are rounded to float32.")
        if lost := _not_carried(shell):
            notices.append(
                f"The file does not carry {listed(lost)}: by itself it can give other results than this run."
            )
        return _written(path, _MODEL_WRITERS[suffix](network), force, *notices)
    raise LstmdbgError(
        "export takes a value and a .npy file, as in `export seq(h) h.npy`, or a .safetensors or .onnx file"
    )
