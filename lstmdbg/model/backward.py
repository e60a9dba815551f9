"""The backward pass of one cell, from its last step to its first. It yields like the forward pass.

    dh      = dh_above + dh_next
    dc      = dh * [o * tanh'(c)] + dc_next
    dz_o    = dh * [c_act * σ'(z_o)]
    dz_f    = dc * [c_prev * σ'(z_f)]
    dz_i    = dc * [g * σ'(z_i)]
    dz_g    = dc * [i * tanh'(z_g)]
    dc_prev = dc * [f]
    dh_prev = W_h.T @ dz
    dW      = Σ dz @ [h_prev, x, 1].T

The factors in brackets need only the forward pass. They are written into the results' slots for many steps at once,
as is dh_above, and the loop completes each in place.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from lstmdbg.model.arrays import Array, sum_of_outer_products, times
from lstmdbg.model.network import Cell
from lstmdbg.model.parameters import Parameters
from lstmdbg.model.tape import CellTape

_CACHED_ELEMENTS = 16384  # per tensor: a stretch of factors should still be in the cache when the loop gets to it

# The factors that an edit of a tensor zeroes. Edits of x, z and h are cut where their gradients are handed on.
_FACTORS_CUT_BY = {
    "f_gate": ("dz_f",),
    "i_gate": ("dz_i",),
    "g_gate": ("dz_g",),
    "o_gate": ("dz_o",),
    "c_keep": ("dz_f", "dc_prev"),
    "c_write": ("dz_i", "dz_g"),
    "c": ("dz_f", "dz_i", "dz_g", "dc_prev"),
    "c_act": ("dc",),
    "h_cell": ("dz_o", "dc"),
}


def backward_ops(cell: Cell) -> tuple[str, ...]:
    """The ops of one frame, in the order that `backward` yields them."""
    output = ("dh",) if cell.projection is None else ("dh", "dh_cell")
    middle = ("dc", "dz_o") if cell.peepholes is None else ("dz_o", "dc")
    return (*output, *middle, "dz_f", "dz_i", "dz_g", "dc_prev", "dh_prev")


def backward(tape: CellTape, W: Array, peepholes: Array | None, projection: Array | None) -> Iterator[str]:
    padding, edited = tape.padding, tape.edited
    W_transposed_times = times(W[:, : tape.dhx.shape[1]].T, tape.batch)
    unproject = None if projection is None else times(projection.T, tape.batch)
    frames = chain.from_iterable(_prepared_stretches(tape))

    for step, dh_next, dh, dh_cell, dc_next, dc, dz, dz_o, dz_f, dz_i, dz_g, dc_prev, dhx in frames:
        dh += dh_next
        yield "dh"
        if edited:
            dh = tape.past_edits("h", dh, step)
        if unproject is None:
            dh_cell = dh
        else:
            unproject(dh, dh_cell)
            yield "dh_cell"

        dz_o *= dh_cell
        dc *= dh_cell
        dc += dc_next
        if peepholes is None:
            yield "dc"
            yield "dz_o"
        else:
            yield "dz_o"
            dc += peepholes[2, :, None] * tape.past_edits("z_peep", dz_o, step)
            yield "dc"

        dz_f *= dc
        yield "dz_f"
        dz_i *= dc
        yield "dz_i"
        dz_g *= dc
        yield "dz_g"
        if edited:
            dz = dz_past_edits(tape, step)

        dc_prev *= dc
        if peepholes is not None:
            _, through_f, through_i, _ = dz.reshape(4, *dc.shape)
            dc_prev += peepholes[0, :, None] * through_f + peepholes[1, :, None] * through_i
        yield "dc_prev"
        W_transposed_times(dz, dhx)
        if (padded := padding[step]) is not None:
            np.copyto(tape.dh_prev[step], dh, where=padded)
        yield "dh_prev"


def weight_gradients(tape: CellTape, gradients: Parameters, lane: int) -> None:
    dz = dz_past_edits(tape, slice(None))
    sum_of_outer_products(dz, tape.hx, gradients["W", lane])
    if tape.cell.projection is not None:
        dh = tape.past_edits("h", tape.dh) * tape.mask[:, None]
        sum_of_outer_products(dh, tape.h_cell, gradients["W_proj", lane])
    if tape.cell.peepholes is not None:
        _, dz_f, dz_i, _ = np.split(dz, 4, axis=1)
        pairs = (dz_f, tape.c_prev), (dz_i, tape.c_prev), (tape.past_edits("z_peep", tape.dz_o), tape.c)
        gradients["peepholes", lane][...] = [np.einsum("tub,tub->u", *pair) for pair in pairs]


def _prepared_stretches(tape: CellTape) -> Iterator[Iterator[tuple[Any, ...]]]:
    stretch = max(1, _CACHED_ELEMENTS // (tape.cell.hidden * tape.batch))
    for stop in range(tape.steps, 0, -stretch):
        steps = slice(max(0, stop - stretch), stop)
        _write_factors(tape, steps)
        yield reversed(tape.backward_frames[steps])


def _write_factors(tape: CellTape, steps: slice) -> None:
    activations, ofi = tape.cell.activations, np.s_[steps, : 3 * tape.cell.hidden]
    dz_o, dz_f, dz_i, dz_g, dc = tape.dz_o[steps], tape.dz_f[steps], tape.dz_i[steps], tape.dz_g[steps], tape.dc[steps]
    g, o, c_act = tape.g_gate[steps], tape.o_gate[steps], tape.c_act[steps]

    tape.gate_activation.slope(tape.z[ofi], tape.gates[ofi], tape.dz[ofi])
    if tape.cell.peepholes is not None:
        activations["o"].slope(tape.z_peep[steps], o, dz_o)
    activations["g"].slope(tape.z_g[steps], g, dz_g)
    activations["c"].slope(tape.c[steps], c_act, dc)
    dc *= o
    dz_o *= c_act
    dz_f *= tape.c_prev[steps]
    dz_i *= g
    dz_g *= tape.i_gate[steps]
    tape.dc_prev[steps] = tape.f_gate[steps]

    padded = ~tape.mask[steps, None] if tape.has_padding else None
    for name, elements in tape.edited.items():
        for factor in _FACTORS_CUT_BY.get(name, ()):
            getattr(tape, factor)[steps][elements[steps]] = 0
    if padded is not None:  # a padded step hands its state on untouched
        np.copyto(tape.dz[steps], 0, where=padded)
        np.copyto(dc, 0, where=padded)
        np.copyto(tape.dc_prev[steps], tape.past_edits("c", np.ones((), dc.dtype), steps), where=padded)


def dz_past_edits(tape: CellTape, steps: int | slice) -> Array:
    if not tape.edited or not any(name.startswith("z_") for name in tape.edited):
        return tape.dz[steps]
    dz_o = tape.past_edits("z_peep", tape.dz_o[steps], steps)
    blocks = {"z_o": dz_o, "z_f": tape.dz_f[steps], "z_i": tape.dz_i[steps], "z_g": tape.dz_g[steps]}
    return np.concatenate([tape.past_edits(name, block, steps) for name, block in blocks.items()], axis=-2)
