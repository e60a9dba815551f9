"""The language computes what NumPy does, and can do nothing else."""

import numpy as np
import pytest

from lstmdbg import Debugger, LstmdbgError
from tests.setups import all_bits


@pytest.fixture(scope="module")
def dbg():
    dbg = Debugger(batch=3, hidden=4, window=5)
    dbg.run("goto iteration=2 op=dW")
    return dbg


@pytest.mark.parametrize(
    "text",
    [
        "h * h - 2 ** c / 3",
        "-h[1:, ::2].T",
        "h[[0, 2], [1, 1]]",
        "h[h > 0].sum()",
        "h[..., None].shape",
        "((h > 0) & ~(c > 0.1)).mean(axis=0)",
        "np.concatenate([h, x], axis=1) @ W_f.T",
        "np.linalg.norm(W_f, 2)",
        "np.where(h > 0, h, np.nan).max(1)",
        "h.std(axis=1, keepdims=True) * np.ones((3, 2))",
        "np.percentile(abs(c), 90)",
        "h.mean() if 0 < h.size < 99 else 0",
        "max(h.min(), 0.5)",
        "np.argsort(h[0])[-1]",
        "np.outer(h[0], c[1]).round(3)",
        "np.arange(1, 7, 2).reshape(3, 1) // 2 % 2",
        "h.astype('float16').dtype == 'float16' and not h.any() or len(h)",
    ],
)
def test_agrees_with_numpy(dbg, text):
    names = {name: dbg.eval(name) for name in ("h", "c", "x", "W_f")}
    np.testing.assert_array_equal(dbg.eval(text), eval(text, {"np": np}, names))


def test_helpers(dbg):
    assert dbg.eval("norm([3, 4])") == 5
    assert dbg.eval("norm([3e200, 4e200])") == pytest.approx(5e200)
    assert dbg.eval("close(sigmoid(z_f), f_gate, rtol=1e-15, atol=0)")
    assert dbg.eval("saturated([0.01, 0.5, 0.99, 0.6])") == 0.5
    assert dbg.eval("saturated(0 * g_gate)") == 0  # the middle of tanh's range
    assert dbg.eval("close(seq(h)[:, 2], at(h, t=2)) and close(seq(h.sum(1)), seq(h).sum(2))")
    assert dbg.eval("at(loss, iteration=1) == history(loss)[1]")


def test_eval_gives_a_copy(dbg):
    dbg.eval("h")[...] = 7
    dbg.eval("[c, W_f]")[1][...] = 7
    assert dbg.eval("h.max() < 1 and W_f.max() < 7")


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "open('x', 'w')",
        "eval('1')",
        "h.__class__",
        "().__class__.__bases__",
        "(lambda: 1)()",
        "[n for n in h]",
        "f'{h}'",
        "'{0.__class__}'.format(h)",
        "(y := 1)",
        "np.load('x.npy')",
        "np.save('x', h)",
        "h.tofile('x')",
        "h.dump('x')",
        "h.fill(0)",
        "h.resize(1)",
        "h.setflags(write=True)",
        "h.base",
        "h.ctypes",
        "h.flat",
        "np.exp(h, h)",
        "np.exp(h, out=h)",
        "h.sum(0, None, b_f)",
        "h.clip(0, 1, h)",
        "np.maximum(h, 0, h)",
        "np.dot(h, W_f[:, :4], h)",
        "np.copyto(h, 0)",
        "np.random.rand()",
        "np.ndarray((1,))",
        "h.astype('O')",
        "np.array([None])",
        "norm(**{'a': h})",
        "norm(*h)",
    ],
)
def test_cannot_run_code_write_or_change_anything(dbg, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = all_bits(dbg)
    with pytest.raises(LstmdbgError):
        dbg.eval(text)
    assert all_bits(dbg) == before
    assert not list(tmp_path.iterdir())


def test_sort_gives_a_sorted_copy(dbg):
    before = dbg.eval("h")
    np.testing.assert_array_equal(dbg.eval("h.sort()"), np.sort(before))
    np.testing.assert_array_equal(dbg.eval("h"), before)


@pytest.mark.parametrize(
    "text",
    [
        "9**9**9",
        "2**4000 * 2**4000",
        "np.ones(10**12)",
        "np.zeros((10**6, 10**6))",
        "np.arange(1e15)",
        "np.eye(10**7)",
        "np.linspace(0, 1, 10**12)",
        "np.ones((10**6, 1)) + np.ones(10**6)",
        "np.ones((10**6, 1)) @ np.ones((1, 10**6))",
        "np.outer(np.ones(10**6), np.ones(10**6))",
        "np.ones((1, 10**6))[np.zeros(10**6).astype('int')]",
        "np.quantile(np.ones((1, 10**6)), np.zeros(10**6), 0)",
        "np.zeros(0).reshape(0, 10**9).sum(0)",
        "np.linalg.norm(np.eye(2000), 2)",
        "np.eye(999).astype('int') @ np.eye(999).astype('int')",
        "max(" + "np.ones(10**8).astype('bool'), " * 9 + ")",
        "0x" + "f" * 4000,
        "(" * 500 + "1" + ")" * 500,
        "-" * 5000 + "1",
        "1" + "+1" * 4000,
        "1" * 20000,
        "seq(" * 30 + "h.sum()" + ")" * 30,
        "history(" * 30 + "loss" + ").sum()" * 30,
    ],
    ids=lambda text: text[:40],
)
def test_too_large_is_refused_by_a_stated_limit(dbg, text):
    with pytest.raises(LstmdbgError, match=r"limit|more than|too many nested|cannot hold"):
        dbg.eval(text)


@pytest.mark.parametrize("text", ["'a' * 10**12", "'%999999999999d' % 1", "1 << 10**12", "np.array(2**99) ** 10**9"])
def test_python_sequences_and_big_integers_cannot_grow(dbg, text):
    with pytest.raises(LstmdbgError, match=r"expected numbers|not allowed"):
        dbg.eval(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f_gat", "did you mean f_gate"),
        ("nrom(h)", "did you mean norm"),
        ("h.mean", r"call it: \.mean\(\)"),
        ("h[9]", "out of bounds"),
        ("h +", "cannot read"),
        ("at(h, t=99)", "t goes from 0 to 4"),
        ("at(h, time=1)", "t=, layer="),
        ("at(h, direction='reverse')", "layer 0 runs forward"),
        ("history(h)", "one number for each iteration"),
        ("h and c", r"\.any\(\)"),
        ("stop.reson", "did you mean reason"),
        ("h.mean(axes=1)", "axes"),
    ],
)
def test_a_mistake_is_named(dbg, text, message):
    with pytest.raises(LstmdbgError, match=message):
        dbg.eval(text)
