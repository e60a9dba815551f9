"""Files are written whole or not at all."""

import io
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lstmdbg.errors import LstmdbgError


def write_file(path: Path, content: bytes, overwrite: bool, durable: bool = True) -> None:
    """`durable` also survives a power cut, and takes a few milliseconds more."""
    if not overwrite:
        refuse_to_overwrite(path)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        if not overwrite:
            path.touch(exist_ok=False)  # another instance may have taken the name meanwhile
        partial.replace(path)
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        raise LstmdbgError(f"cannot write {path}: {error.strerror}") from None


def refuse_to_overwrite(path: Path) -> None:
    if os.path.lexists(path):
        raise LstmdbgError(f"{path} exists; add --force to replace it")


def numpy_file(value: Any) -> tuple[str, bytes]:
    """The suffix and content of a file for one array, or for a dict of them."""
    buffer = io.BytesIO()
    if isinstance(value, Mapping):
        np.savez(buffer, allow_pickle=False, **value)
    else:
        np.save(buffer, value, allow_pickle=False)
    return ".npz" if isinstance(value, Mapping) else ".npy", buffer.getvalue()
