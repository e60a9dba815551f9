"""Commands that say what is wrong. None of them changes the debugger."""

from typing import Any

from lstmdbg.commands.parsing import whole_number, words
from lstmdbg.commands.registry import command
from lstmdbg.commands.result import Result
from lstmdbg.commands.shell import Shell
from lstmdbg.errors import LstmdbgError
from lstmdbg.explain.flow import CellFlow
from lstmdbg.explain.flow import flow as follow_gradient
from lstmdbg.views.flow import flow_report


@command("Explain", "flow", "[layer=N] [direction=forward|reverse]", "words")
def flow(shell: Shell, text: str) -> Result:
    """Show how the gradient travels back through time in this iteration, and where it dies.

    It works from any position. Without targets it puts a random gradient on the last h. The signal is the gradient
    that enters a cell at its last step, followed alone; it is dead once under 0.1% of it is left.
    `result` has, by t, the norms `dh` and `dc`, `signal`, `cell_share` (the rest goes through h) and `forget` (the mean
    gate); `half_life` by unit; `reach` in steps; `dies_at` (a t), `gate` and `cut_at` (a t, if one step cut it), or
    None; `seeded`; and all of these for each cell in `cells`.
    """
    given: dict[str, Any] = {}
    for name, _, value in (word.partition("=") for word in words(text)):
        if name not in ("layer", "direction"):
            raise LstmdbgError(f"flow takes layer= and direction=, not {name[:40]!r}")
        given[name] = whole_number(value, "a layer's number") if name == "layer" else value
    view = shell.session.view()
    lane, seeded = view.at(**given).place.lane, not view.engine.has_backward
    cells = follow_gradient(view)
    data = {**_flow_data(cells[lane]), "seeded": seeded, "cells": [_flow_data(cell) for cell in cells]}
    return Result(flow_report(cells, cells[lane], view.position.iteration, seeded), data)


def _flow_data(cell: CellFlow) -> dict[str, Any]:
    data = {name: value for name, value in vars(cell).items() if name != "death"}
    return data | dict(zip(("dies_at", "gate", "cut_at"), cell.death or (None,) * 3, strict=False))
