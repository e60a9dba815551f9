"""Everything that the settings resolve to."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from lstmdbg.model.dataset import Dataset
from lstmdbg.model.engine import Engine
from lstmdbg.model.network import Network
from lstmdbg.model.training import Training


class Note(NamedTuple):
    """One line of `info` about the input."""

    kind: Literal["found", "assumed", "left out"]
    text: str


@dataclass(frozen=True, eq=False)
class Problem:
    network: Network
    dataset: Dataset
    training: Training
    dtype: np.dtype[Any]
    notes: tuple[Note, ...] = ()

    def engine(self) -> Engine:
        return Engine(self.network, self.dataset, self.dtype)
