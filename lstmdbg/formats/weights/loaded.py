"""What every reader of weights returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmdbg.model.arrays import Array
from lstmdbg.model.network import Network
from lstmdbg.model.problem import Note


@dataclass(frozen=True, eq=False)
class LoadedWeights:
    network: Network
    dtype: np.dtype[Any]
    notes: tuple[Note, ...] = ()
    # Which of "activation", "gate_activation", "head" and "readout" the file states. A setting may change the others.
    stated: frozenset[str] = frozenset()
    mask_value: float | None = None
    h0: Sequence[Array] | None = None  # a state stored in the file: for each cell, (1 or samples, units)
    c0: Sequence[Array] | None = None
