import numpy as np
import pytest

from lstmdbg import Debugger, LstmdbgError
from lstmdbg.views.text import to_text
from tests.explain_support import edited_debugger
from tests.setups import all_bits, cells_of


def cell_path_only(*commands, **settings):
    """No gradient goes through the recurrent weights, so the forget gate alone decides."""
    dbg = Debugger(**{"data": np.ones((2, 30, 1)), "targets": np.ones((2, 30, 1)), "hidden": 3, **settings})
    for command in ("set W[:, :3] = 0", *commands):
        dbg.run(command)
    return dbg


@pytest.mark.parametrize("seed", range(21))
def test_it_shows_the_runs_own_gradient(seed):
    dbg = edited_debugger(seed)
    cells = [(dbg.eval(f"seq(dh, {cell})"), dbg.eval(f"seq(mask, {cell})")) for _, cell in cells_of(dbg)]
    dbg.run("goto iteration=1 op=x")
    before = all_bits(dbg)
    result = dbg.run("flow")
    for (dh, mask), found in zip(cells, result.cells, strict=True):
        np.testing.assert_allclose(found["dh"], np.sqrt((dh**2 * mask[..., None]).sum(axis=(0, 2))), rtol=1e-12)
    assert max(map(len, to_text(result.view, 80).splitlines())) <= 80
    assert all_bits(dbg) == before


@pytest.mark.parametrize("settings", [{}, {"reverse": True}, {"targets": None}, {"lengths": np.array([30, 17])}])
def test_a_signal_fades_by_the_forget_gate(settings):
    result = cell_path_only("pin f_gate = 0.25", **settings).run("flow")
    signal = result.signal if "reverse" in settings else result.signal[::-1]
    np.testing.assert_allclose(signal[2:16] / signal[1:15], 0.25)
    np.testing.assert_allclose(result.half_life, 0.5)
    np.testing.assert_allclose(result.cell_share, 1)
    assert signal[0] == 1 and signal[result.reach] >= 1e-3 > signal[result.reach + 1]
    assert (result.gate, result.cut_at, result.seeded) == ("f_gate", None, "targets" in settings)
    assert result.dies_at == (result.reach + 1 if "reverse" in settings else 28 - result.reach)


@pytest.mark.parametrize(
    ("edit", "death"),
    [
        ("set at(f_gate, t=0)[:] = 1", (None, None, None)),
        ("set at(f_gate, t=12)[:] = 0", (11, 12, "f_gate")),
        ("set at(o_gate, t=29)[:] = 1e-6", (28, 29, "o_gate")),
        ("set at(c_prev, t=0)[:] = 30", (28, 29, "c_act")),
        ("set at(c, t=20)[:] = 0.1", (19, 20, "edit")),
    ],
)
def test_the_step_and_gate_that_cut_it(edit, death):
    result = cell_path_only("pin f_gate = 1", "pin i_gate = 0.01", "goto op=loss", edit).run("flow")
    assert (result.dies_at, result.cut_at, result.gate) == death


def test_no_gradient_and_nan_are_said():
    assert "No gradient" in str(cell_path_only("set W_out = 0").run("flow"))
    assert "not finite" in str(cell_path_only(data=np.full((2, 30, 1), np.nan)).run("flow"))


def test_another_cell():
    dbg = Debugger(task="adding", layers=2, bidirectional=True, readout="last", hidden=3)
    result = dbg.run("flow layer=1 direction=reverse")
    assert (result.layer, result.direction, result.entry, result.reach) == (1, "reverse", 19, 0)
    for text, message in [("layer=2", "from 0 to 1"), ("direction=up", "no direction"), ("t=1", "takes layer=")]:
        with pytest.raises(LstmdbgError, match=message):
            dbg.run(f"flow {text}")
