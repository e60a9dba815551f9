import numpy as np
import pytest

from lstmdbg import Debugger, LstmdbgError
from lstmdbg.debugger.expressions.expression import Expression
from lstmdbg.explain.why import why
from lstmdbg.explain.why.elements import Element
from lstmdbg.explain.why.trace import Tracer
from lstmdbg.model.tensors import tensors_of
from lstmdbg.views.text import to_text
from tests.explain_support import edited_debugger
from tests.setups import all_bits, cells_of, rough_debugger


def some_elements(dbg, random):
    engine = dbg.shell.session.engine
    for lane, cell in cells_of(dbg):
        for name in tensors_of(engine, lane):
            tensor = f"at({name}, {cell}, t={random.integers(engine.dataset.steps)})"
            shape = np.shape(dbg.eval(tensor))
            index = [int(random.integers(n)) * (axis > 0 or random.random() < 0.4) for axis, n in enumerate(shape)]
            yield tensor + (str(index) if index else "")


@pytest.mark.parametrize("seed", range(28))
def test_the_parts_of_every_tensor_sum_to_its_value(seed):
    dbg = edited_debugger(seed)
    view, before = dbg.shell.session.view(), all_bits(dbg)
    tracer = Tracer(view)
    for text in some_elements(dbg, np.random.default_rng(seed)):
        result = dbg.run(f"why {text} depth=0")
        assert result.value == dbg.eval(text), text
        assert len(result.parts) == len(result.labels)
        assert abs(result.parts.sum() - result.total) <= 1e-12 * max(1, np.abs(result.parts).max()), text
        root = why(view, Expression(text).node, 0).root
        if not root.rule.outer:
            assert result.total == result.value
        elif function := {"exp": np.exp, "sqrt": np.sqrt, "tanh": np.tanh}.get(root.rule.outer):
            assert function(result.total) == pytest.approx(result.value, abs=1e-12), text
        elif root.rule.outer == "σ":
            assert 1 / (1 + np.exp(-result.total)) == pytest.approx(result.value, abs=1e-12), text
        for term in root.leading_terms(3):  # the elements that it names are the numbers that it shows
            assert all(source.position <= root.element.position for source in term.sources), text
            for factor, shown in zip(term.factors, term.numbers, strict=False):
                if isinstance(factor, Element) and term.value:
                    assert tracer.value(factor) == shown, text
    assert all_bits(dbg) == before


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rounding_is_a_small_part_of_its_own(dtype):
    dbg = Debugger(dtype=dtype)
    dbg.run("goto op=loss")
    for name in ("c", "z_f", "h"):
        result = dbg.run(f"why {name}")
        assert result.labels[-1] == "rounding"
        assert abs(result.parts[-1]) < 4 * np.finfo(dtype).eps * np.abs(result.parts).sum()
        assert result.parts.sum() == pytest.approx(result.value, abs=1e-12)


def test_a_cell_by_hand():
    dbg = Debugger(data=np.zeros((1, 4, 1)), hidden=1, c0=np.full((1, 1, 1), 8.0))
    for command in ("pin f_gate = 0.5", "pin i_gate = 1", "pin g_gate = 0.25", "goto t=2 op=h", "set f_gate = 0.125"):
        dbg.run(command)
    dbg.run("next")
    result = dbg.run("why c[0, 0]")
    assert result.labels == ["before t=0", "t=0", "t=1", "t=2", "t=3"]
    assert result.kept.tolist() == [1 / 64, 1 / 32, 1 / 16, 1 / 2, 1]
    assert result.parts.tolist() == [1 / 8, 1 / 128, 1 / 64, 1 / 8, 1 / 4]
    assert "0.125 at t=2" in str(result)
    assert "from the edit `pin f_gate = 0.5`" in str(result)
    dbg.run("assert close(sum(result.parts), c[0, 0])")
    dbg.run("set at(c, t=2)[0] = 3")
    assert dbg.run("why c").labels == ["edit at t=2", "t=3"]


def test_the_column_that_drives_a_gate_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("small,[red]price\n" + "".join(f"0.{n},{900 + n}\n" for n in range(9)))
    dbg = Debugger(data=tmp_path / "t.csv", window=3, hidden=4)
    dbg.run("goto t=1 op=h")
    result = dbg.run("why f_gate[0, 2]")
    assert result.labels[np.abs(result.parts).argmax()] == "W_f[2, 5] * x[0, 1]"
    assert "x[0, 1] '[red]price'" in str(result)


def test_depth_goes_as_far_as_asked():
    dbg = Debugger(hidden=2, window=30)
    dbg.run("goto t=29 op=h")
    assert "(t=28)" not in str(dbg.run("why c depth=1"))
    assert "the initial state" in str(dbg.run("why c depth=100"))


@pytest.mark.parametrize("seed", range(8))
def test_a_nan_in_the_data_is_found_from_any_later_tensor(seed):
    random = np.random.default_rng(seed)
    dbg = rough_debugger(seed, iterations=9, shuffle=False)
    dbg.run("goto iteration=2 op=x t=0")
    dbg.run(f"set x[0, 0] = {random.choice(['nan', 'inf - inf'])}")
    birth = dbg.shell.session.position
    dbg.run("goto iteration=7 op=update")
    results = [dbg.run(f"why {text}") for text in ["nan", *some_elements(dbg, random)]]
    bad = [result for result in results if not np.isfinite(result.value)]
    assert len(bad) > 5
    for result in bad:
        assert (result.birth["tensor"], result.birth["iteration"], result.birth["t"]) == ("x", 2, 0), result
        assert not any(np.isfinite(link["value"]) for link in result.chain)
    dbg.run(bad[0].goto)
    assert dbg.shell.session.position == birth


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float16", "optimizer": "adam"},
        {"activation": "relu", "lr": 50, "task": "adding", "optimizer": "sgd"},
        {"data": np.full((2, 3, 1), 1e6), "targets": np.zeros((2, 1)), "dtype": "float16", "iterations": 40},
        {"data": np.ones((2, 3, 1)), "targets": np.array([[0], [np.nan]]), "batch": 1, "iterations": 40},
    ],
)
def test_the_birth_is_where_break_nan_stops(settings):
    dbg = Debugger(**settings)
    dbg.run("continue")
    stop, iteration = dbg.eval("stop"), dbg.eval("iteration")
    assert dbg.run("why nan").birth["iteration"] == iteration
    dbg.run("goto iteration=30 op=loss")
    result = dbg.run("why loss")
    assert (result.birth["iteration"], result.birth["tensor"][0]) == (iteration, stop["tensor"][0])
    assert result.birth["origin"] == stop["origin"]


def test_a_nan_comes_through_carried_state():
    x = np.ones((4, 3, 1))
    x[0, 1] = np.nan
    dbg = Debugger(data=x, batch=1, stateful=True, hidden=2)
    dbg.run("continue")
    dbg.run("goto end")
    assert dbg.run("why h").goto == "goto iteration=0 t=1 op=x"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("h[0, 0]", "not computed yet"),
        ("at(c, t=4)", "not computed yet"),
        ("dW_f", "not computed yet"),
        ("at(c, iteration=1)", "lies ahead"),
        ("c[0, 99]", r"shape \(1, 32\)"),
        ("c[0, 3:3]", "picks no element"),
        ("c['a']", "shape"),
        ("f_gat", "did you mean f_gate"),
        ("c * 2", "an element of a tensor"),
        ("c depth=-1", "number of ops"),
        ("nan", "every tensor is finite"),
    ],
)
def test_bad_questions_and_the_future(text, message):
    dbg = Debugger()
    dbg.run("goto op=update")
    dbg.run("goto t=3 op=c")
    with pytest.raises(LstmdbgError, match=message):
        dbg.run(f"why {text}")


def test_it_fits_80_columns():
    dbg = Debugger(layers=2, bidirectional=True)
    dbg.run("goto iteration=1 op=update")
    for text in ("c", "f_gate", "dz_f", "at(x, layer=1)", "loss", "dW_f", "W"):
        assert max(map(len, to_text(dbg.run(f"why {text}").view, 80).splitlines())) <= 80, text
