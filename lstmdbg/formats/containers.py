"""Files that hold arrays. Nothing here unpickles, and sizes are checked before anything is unpacked."""

import importlib
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lstmdbg.errors import LstmdbgError
from lstmdbg.limits import FILE_BYTES, MAPPED_BYTES, check_bytes
from lstmdbg.model.arrays import Array
from lstmdbg.wording import did_you_mean

_REASON_CHARACTERS = 300
_PICKLED = "it holds Python objects, and unpickling can run code; save numeric arrays, each under its own name"
_PLAIN_WORDS = {
    "allow_pickle": _PICKLED,
    "Python objects": _PICKLED,
    "mmap length": "it is cut short",
    "EOF": "it is cut short",
    "magic string": "it was not written by np.save",
}


def require(package: str, kind: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise LstmdbgError(f"{kind} files need the {package} package: pip install {package}") from error


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Libraries fail on a damaged file with every type of exception; each becomes an error that names the file."""
    try:
        if not path.exists():
            neighbours = [each.name for each in path.parent.glob("*")]
            raise LstmdbgError(f"{path}: no such file{did_you_mean(path.name, neighbours)}")
        if not path.is_file():
            raise LstmdbgError(f"{path} is {'a folder' if path.is_dir() else 'a device or a pipe'}, not a file")
        if not path.stat().st_size:
            raise LstmdbgError(f"{path} is empty")
        yield
    except LstmdbgError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:_REASON_CHARACTERS] or type(error).__name__
        if isinstance(error, KeyError | IndexError | AttributeError | TypeError):  # these say nothing by themselves
            reason = f"a part is missing or malformed ({reason})"
        raise LstmdbgError(f"cannot read {path} as {kind}: {reason}") from error


def open_zip(path: Path) -> zipfile.ZipFile:
    """zipfile never unpacks more than a member's declared size, so the sum of those bounds the memory."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise ValueError("it is cut short, or is no zip archive") from None
    check_bytes(f"{path}, unpacked,", sum(member.file_size for member in archive.infolist()), FILE_BYTES)
    return archive


def read_npy(path: str | Path) -> Array:
    """A large file is mapped. A small one is copied, so that rewriting it cannot change a run."""
    with reading(Path(path), "a .npy array"):
        try:
            mapped = np.lib.format.open_memmap(path, mode="r")
            return mapped if mapped.nbytes > MAPPED_BYTES else np.array(mapped)
        except ValueError as error:
            raise _in_plain_words(error) from None


def read_npz(path: str | Path) -> dict[str, Array]:
    arrays = {}
    with reading(Path(path), "a .npz archive"), open_zip(Path(path)) as archive:
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as member:
                    try:
                        arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
                    except ValueError as error:
                        raise ValueError(f"{name}: {_in_plain_words(error)}") from None
        if not arrays:
            raise ValueError("it holds no arrays")
    return arrays


def _in_plain_words(error: ValueError) -> ValueError:
    return next((ValueError(plain) for words, plain in _PLAIN_WORDS.items() if words in str(error)), error)
