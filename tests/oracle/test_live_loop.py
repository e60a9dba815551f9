"""What `watch` does to the loop around it: nothing."""

import copy
import gc
import pickle
import random
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lstmdbg import Captured, LstmdbgError, watch
from lstmdbg.live.calls import Call
from tests.oracle.live_support import Attender, in_empty_folder, train  # noqa: F401


def spoil(model, batch):
    batch["y"][0] = torch.inf


def live_calls():
    return sum(type(each) is Call for each in gc.get_objects())


@pytest.mark.parametrize(
    "options", [{}, {"when": "f_gate.mean() < 0.01"}, {"when": "norm(dh) > 0", "interactive": True}]
)
def test_results_and_random_generators_are_the_same_to_the_bit(options, monkeypatch):
    monkeypatch.setattr("lstmdbg.tui.run_tui", lambda *_: random.random())

    def outcome(watched):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        model = Attender(num_layers=2, dropout=0.3)
        with watch(model, **options) if watched else nullcontext():
            losses = train(model, 5)
        draws = torch.tensor([random.random(), np.random.random()], dtype=torch.float64)
        return losses, model.state_dict(), [each.grad for each in model.parameters()], torch.get_rng_state(), draws

    torch.testing.assert_close(outcome(True), outcome(False), rtol=0, atol=0)


def test_the_first_use_draws_no_random_number():
    script = "import lstmdbg, random; s = random.getstate(); lstmdbg.watch; assert s == random.getstate()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_model_can_be_copied_and_pickled_meanwhile():
    with watch(model := Attender()) as watcher:
        assert b"lstmdbg" not in pickle.dumps(model)
        train(copy.deepcopy(model), 2, {0: spoil})
    assert not watcher.captures


def test_no_call_is_kept_alive_though_the_losses_are():
    gc.collect()
    before = live_calls()
    with watch(model := Attender(), when="f_gate.mean() < 0.01", every=2) as watcher:
        losses = train(model, 10)
        for _ in range(10):
            model(torch.ones(1, 2, 9))
        assert live_calls() - before == 1
        losses.append(model(torch.ones(1, 2, 9)))
    assert live_calls() == before
    assert watcher.step == 10


def test_an_exception_passes_after_the_capture_and_leaves_no_hook():
    lstm, x = nn.LSTM(2, 3), torch.full((4, 1, 2), torch.nan, requires_grad=True)
    with pytest.raises(KeyError), watch(lstm, stop=True) as watcher:
        y = lstm(x)[0]
        raise KeyError
    y.sum().backward()
    assert [each.origin for each in watcher.captures] == ["input"]
    assert not nn.modules.module._has_any_global_hook()
    assert not x._backward_hooks


def test_stop_ends_the_loop_before_the_weights_are_spoiled():
    with pytest.raises(Captured, match="gradient from above"), watch(model := Attender(), stop=True):
        train(model, 5, {2: spoil})
    assert all(each.isfinite().all() for each in model.parameters())


def test_a_condition_fires_once_and_the_nan_watch_goes_on_and_each_opens(monkeypatch):
    opened = []
    monkeypatch.setattr("lstmdbg.tui.run_tui", lambda shell, _: opened.append(shell.eval("op")))
    with watch(model := Attender(), when="c.max() > 0", interactive=True) as watcher:
        train(model, 6, {3: spoil})
    assert [(each.step, each.origin) for each in watcher.captures] == [(0, "condition"), (3, "gradient")]
    assert opened == ["c", "dy_pred"]


def test_nothing_is_overwritten_and_a_failed_write_does_not_end_the_loop():
    Path("taken").touch()
    paths = []
    for folder in ("my runs", "my runs", "taken"):
        with watch(model := Attender(), folder=folder) as watcher:
            train(model, 2, {0: spoil})
        paths.append(watcher.captures[0].path)
    assert [path and path.name for path in paths] == ["rnn-step0.lstmdbg", "rnn-step0-2.lstmdbg", None]
    assert "could not be saved" in watcher.captures[0].report


def test_a_second_pass_through_a_retained_graph_is_watched():
    with watch(lstm := nn.LSTM(2, 3)) as watcher:
        y = lstm(torch.ones(4, 1, 2))[0].sum()
        y.backward(retain_graph=True)
        (y * torch.inf).backward()
    assert (watcher.captures[0].step, watcher.captures[0].origin) == (0, "gradient")


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_call_is_watched(reentrant):
    with watch(lstm := nn.LSTM(2, 3)) as watcher:
        y = checkpoint(lambda x: lstm(x)[0].sin(), torch.ones(4, 1, 2, requires_grad=True), use_reentrant=reentrant)
        (y.sum() * torch.inf).backward()
    assert watcher.captures[0].origin == "gradient"


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_model_is_watched():
    with watch(model := torch.compile(Attender(), backend="eager")) as watcher:
        train(model, 3, {1: spoil})
    assert (watcher.captures[0].step, watcher.captures[0].origin) == (1, "gradient")


@pytest.mark.filterwarnings("ignore")
def test_the_model_can_be_exported_meanwhile():
    lstm, x = nn.LSTM(2, 3), torch.ones(4, 1, 2)
    with watch(lstm):
        exported = torch.jit.trace(lstm, x), torch.export.export(lstm, (x,)).module()
    for each in exported:
        torch.testing.assert_close(each(x), lstm(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"when": "f_gat.mean() < 0.1"}, "did you mean f_gate"),
        ({"when": "f_gate.mean( < 0.1"}, "cannot read"),
        ({"when": "f_gate < 0.1"}, r"add \.any\(\)"),
        ({"when": "loss > 10"}, "cannot use loss"),
        ({"when": "norm(W_out) > 10"}, "no head"),
        ({"when": lambda: True}, "condition as text"),
        ({"when": "c.max() > 1", "every": 0}, "every"),
        ({"every": 10}, "needs a condition"),
        ({"module": "rn"}, "did you mean rnn"),
    ],
)
def test_a_bad_option_is_refused_before_the_loop(options, message):
    with pytest.raises(LstmdbgError, match=message):
        watch(Attender(), **options)


def test_a_condition_that_fails_on_a_batch_is_reported_once(capsys):
    with watch(model := Attender(), when="f_gate[9, 0] < 0.1"):
        assert len(train(model, 3)) == 3
    assert capsys.readouterr().err.count("out of bounds") == 1


def test_what_is_not_watched_is_named(capsys):
    with watch(nn.ModuleDict({"rnn": nn.LSTM(2, 3), "cell": nn.LSTMCell(2, 3)})):
        pass
    said = capsys.readouterr().err
    assert "not watched: cell (LSTMCell)" in said
    assert "never called rnn" in said
