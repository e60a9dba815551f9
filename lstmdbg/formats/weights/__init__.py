"""Weights in: a file or a dict of arrays becomes a `Network`, with notes on what was found, assumed and left out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.containers import read_npz, reading
from lstmdbg.formats.weights.loaded import LoadedWeights
from lstmdbg.formats.weights.named import read_named
from lstmdbg.formats.weights.tensors import flatten, read_safetensors

__all__ = ["LoadedWeights", "read_weights"]


def read_weights(source: str | Path | Mapping[str, Any], module: str | None = None) -> LoadedWeights:
    if isinstance(source, Mapping):
        return read_named(flatten(source), module)
    if not isinstance(source, str | Path):
        raise LstmdbgError(f"weights are a path or a dict of arrays, such as a state_dict, not {type(source).__name__}")
    path = Path(source)
    if path.suffix == ".npz":
        return read_named(read_npz(path), module)
    with reading(path, "safetensors"):
        return read_named(read_safetensors(path)[0], module)
