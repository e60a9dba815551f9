"""PyTorch checkpoints, read by PyTorch's restricted unpickler.

Checkpoints often hold objects beside their tensors: the run's arguments, NumPy scalars, or the whole model. Each
class or function that the file names is swapped for an inert stand-in, so none is ever imported or called.
"""

import pickletools
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.containers import open_zip, require
from lstmdbg.formats.weights.tensors import flatten
from lstmdbg.model.arrays import Array

_SAVE_AGAIN = "save the weights with torch.save(model.state_dict(), path)"
_OLD_CONTAINER_START = b"\x80\x02\x8a\x0a"  # a pickled magic number; the fourth pickle is the checkpoint


class _Inert(dict[str, Any]):
    """Of an nn.Module it keeps the children, under the names that they have in a state_dict."""

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        for part in ("_parameters", "_buffers", "_modules"):
            if isinstance(state, dict):
                self.update(state.get(part, {}))


class _AnyDict:
    """The unpickler sets items only on the built-in dicts."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


class _AnyList:
    def __new__(cls, *_: Any) -> Any:
        return []


def read_checkpoint(path: Path) -> dict[str, Array]:
    names = _globals_of_file(path)
    if any("quantized" in name or name == "torch.ScriptObject" for name in names):
        raise LstmdbgError(f"{path} holds a quantised model, which cannot be run; open the weights it was made from")
    torch = require("torch", "PyTorch")
    if torch.__version__ < "2.10":  # its version string compares as a version
        raise LstmdbgError(f"torch {torch.__version__} lets a checkpoint run code: pip install 'torch>=2.10'")
    stand_ins = [(_stand_in(name), name) for name in names]
    with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(stand_ins), path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except torch.serialization.pickle.UnpicklingError as error:
            # PyTorch's own message begins by advising an unsafe load.
            raise ValueError(f"{error.__context__ or error}; {_SAVE_AGAIN}") from None
    return flatten(checkpoint if isinstance(checkpoint, dict) else {"checkpoint": checkpoint})


def _stand_in(name: str) -> type:
    if name.lower().endswith("dict") and not name.startswith("torch.nn."):
        return _AnyDict
    return _AnyList if name == "collections.deque" else _Inert


def _globals_of_file(path: Path) -> set[str]:
    with path.open("rb") as file:
        start = file.read(4)
        if start == _OLD_CONTAINER_START:
            file.seek(0)
            return {name for _ in range(4) for name in _globals_of_pickle(file)}
    if not start.startswith(b"PK"):
        raise ValueError(f"it is a plain pickle, and unpickling can run code; {_SAVE_AGAIN}, or with np.savez")
    with open_zip(path) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if "constants.pkl" in members:
            raise ValueError(f"it is a TorchScript program, which is code; {_SAVE_AGAIN}")
        with archive.open(members["data.pkl"]) as member:
            return _globals_of_pickle(member)


def _globals_of_pickle(stream: IO[bytes]) -> set[str]:
    names = (str(argument) for op, argument, _ in pickletools.genops(stream) if op.name == "GLOBAL")
    return {name.replace(" ", ".").replace("__builtin__", "builtins").replace("copy_reg", "copyreg") for name in names}
