"""A time-travel debugger for LSTMs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lstmdbg.errors import LstmdbgError

if TYPE_CHECKING:
    from lstmdbg.api import Debugger

__all__ = ["Debugger", "LstmdbgError"]

# Imported on first use, so that `--help` and the pytest plugin load no NumPy.
_HOMES = {"Debugger": "lstmdbg.api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lstmdbg' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
