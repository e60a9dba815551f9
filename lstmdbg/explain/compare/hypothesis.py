"""A slip that an implementation may have, stated as changes to the one engine's run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lstmdbg.explain.trial import Trial
from lstmdbg.model.activations import Activation
from lstmdbg.model.arrays import Array
from lstmdbg.model.iteration import Override
from lstmdbg.model.network import GATES, Cell, Network

Change = Callable[[Array, Cell], object]
"""Rewrites, in place, a cell's weights or their gradient, with the biases as last columns."""


@dataclass(frozen=True)
class Hypothesis:
    cause: str
    words: str  # what their code does
    changes: Sequence[Override] = ()
    network: Network | None = None
    stacking: str = GATES  # the order of the blocks in their z and dz
    layout: Change | None = None  # from the run's dW to theirs


def with_activations(trial: Trial, gates: str, change: Callable[[Activation], Activation]) -> Network:
    def changed(cell: Cell) -> Cell:
        return replace(
            cell, activations={**cell.activations, **{gate: change(cell.activations[gate]) for gate in gates}}
        )

    layers = (replace(layer, cells=tuple(map(changed, layer.cells))) for layer in trial.network.layers)
    return replace(trial.network, layers=tuple(layers))
