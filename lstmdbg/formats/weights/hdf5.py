"""The contents of an HDF5 file, which must be all its own: it may not point at other files."""

from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.weights.common import require
from lstmdbg.formats.weights.tensors import from_bfloat16_bits
from lstmdbg.limits import FILE_BYTES, check_bytes
from lstmdbg.model.arrays import Array


class Contents(NamedTuple):
    arrays: dict[str, Array]
    attributes: dict[str, dict[str, Any]]  # of every group, by path; the root's is ""


def read_hdf5(stream: IO[bytes], path: Path) -> Contents:
    h5py = require("h5py", "Keras")
    with h5py.File(stream, "r") as file:
        links: dict[str, Any] = {}
        file.visititems_links(links.__setitem__)
        items = {name: file[name] for name, link in links.items() if isinstance(link, h5py.HardLink)}
        datasets = {name: item for name, item in items.items() if isinstance(item, h5py.Dataset)}
        outside = [name for name, link in links.items() if isinstance(link, h5py.ExternalLink)]
        outside += [name for name, dataset in datasets.items() if dataset.external or dataset.is_virtual]
        if outside:
            raise LstmdbgError(f"{path}: {outside[0]} points into another file, which is not followed")
        numeric = {name: each for name, each in datasets.items() if each.shape and each.dtype.kind in "fiuV"}
        check_bytes(f"{path}, unpacked,", sum(dataset.nbytes for dataset in numeric.values()), FILE_BYTES)
        groups = {"": file} | {name: item for name, item in items.items() if isinstance(item, h5py.Group)}
        return Contents(
            {name: _as_array(dataset) for name, dataset in numeric.items()},
            {name: {key: _as_text(value) for key, value in group.attrs.items()} for name, group in groups.items()},
        )


def _as_array(dataset: Any) -> Array:
    if dataset.dtype == np.dtype("V2"):  # how Keras stores bfloat16
        return from_bfloat16_bits(dataset[()].tobytes()).reshape(dataset.shape)
    return dataset[()]


def _as_text(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim:
        return [_as_text(each) for each in value]
    return value.decode() if isinstance(value, bytes) else value
