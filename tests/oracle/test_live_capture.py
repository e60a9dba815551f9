"""What `watch` captures: the numbers against PyTorch's, and the verdict against a planted fault."""

import shlex

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from lstmdbg import Debugger, watch
from tests.oracle.live_support import Attender, in_empty_folder, train  # noqa: F401

NAN = float("nan")


def reopened(capture):
    debugger = Debugger()
    debugger.run(f"source {shlex.quote(str(capture.path))}")
    return debugger


def assert_same_gradients(debugger, lstm, tolerance):
    debugger.run("goto end")
    for layer in range(lstm.num_layers):
        for direction, suffix in [("forward", ""), ("reverse", "_reverse")][: 1 + lstm.bidirectional]:
            i, f, g, o = torch.cat([getattr(lstm, f"weight_{k}_l{layer}{suffix}").grad for k in ("hh", "ih")], 1).chunk(
                4
            )
            ours = debugger.eval(f"at(dW, layer={layer}, direction='{direction}')")
            np.testing.assert_allclose(ours, torch.cat([f, i, g, o]), rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    options=st.fixed_dictionaries(
        {"num_layers": st.integers(1, 2), "proj_size": st.sampled_from([0, 2])}
        | dict.fromkeys(["batch_first", "bidirectional", "bias"], st.booleans())
    ),
    form=st.sampled_from(["batched", "unbatched", "sorted", "unsorted"]),
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    dtype=st.sampled_from([torch.float64, torch.float32]),
    used=st.sets(st.integers(0, 2), min_size=1),
    state=st.sampled_from([None, "positional", "keyword"]),
    meddling=st.sampled_from([None, "in place", "hook"]),
)
def test_captured_gradients_match_pytorch(options, form, lengths, dtype, used, state, meddling):
    dtype = torch.float64 if meddling == "in place" else dtype  # PyTorch's float32 kernel needs its output unchanged
    lstm = nn.LSTM(3, 5, **options).to(dtype)
    x = torch.randn(len(lengths), max(lengths), 3, dtype=dtype)
    if form.endswith("sorted"):
        ordered = form == "sorted"
        x = pack_padded_sequence(x, sorted(lengths, reverse=True) if ordered else lengths, True, ordered)
    else:
        x = x[0] if form == "unbatched" else x if lstm.batch_first else x.transpose(0, 1)
    hx = state and tuple(torch.randn_like(each) for each in lstm(x)[1])
    with watch(lstm, when="h.max() < 100") as watcher:
        y, final = lstm(input=x, hx=hx) if state == "keyword" else lstm(x, hx)
        outputs = [[y.data if form.endswith("sorted") else y, *final][n] for n in used]
        for output in outputs:
            if meddling == "in place":
                output.mul_(3)
            elif meddling == "hook":
                output.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        loss = sum((output * torch.randn_like(output)).sum() for output in outputs)
        loss.backward()
    [capture] = watcher.captures
    assert "differs" not in capture.report
    assert_same_gradients(reopened(capture), lstm, 1e-10 if dtype == torch.float64 else 2e-5)


def in_data(model, batch):
    batch["x"][2, 1, 4] = NAN


def in_loss(model, batch):
    batch["y"][1] = model(batch["x"]).detach()[1]  # the root of an error of 0 has no slope


def in_weights(model, batch):
    model.rnn.weight_hh_l0.data[0, 0] = NAN


def in_convolution(model, batch):
    model.conv.bias.data[0] = torch.inf


def in_attention(model, batch):
    model.temperature = 0.0


@pytest.mark.parametrize(
    ("fault", "origin", "words"),
    [
        (in_data, "input", "sample 2, step 3"),
        (in_loss, "gradient", "dy_pred[1, 0, 0]"),
        (in_attention, "gradient", "forward pass was finite"),
        (in_weights, "weights", "not finite: rnn.weight_hh_l0"),
        (in_convolution, "input", "not finite: conv.bias"),
    ],
)
def test_a_fault_planted_in_a_convolution_lstm_attention_model(fault, origin, words, capsys):
    with watch(model := Attender()) as watcher:
        losses = train(model, 6, {3: fault})
    [capture] = watcher.captures
    assert len(losses) == 6
    assert (capture.module, capture.step, capture.origin) == ("rnn", 3, origin)
    assert "arrived from outside" in capture.report
    assert words in capture.report
    last_line = len(capture.path.read_text().splitlines())
    assert f"lstmdbg replay lstmdbg-captures/rnn-step3.lstmdbg --line {last_line}" in capsys.readouterr().err
    debugger = reopened(capture)
    assert debugger.eval("stop.reason") == "nan"
    assert debugger.shell.session.position == capture.debugger.shell.session.position
    assert np.isfinite(debugger.eval("W")).all() == (origin != "weights")  # as they were before the optimizer's step


def test_a_collapsed_forget_gate_is_caught_on_a_tested_step_with_pytorchs_gradients():
    def collapse(model, batch):
        model.rnn.bias_ih_l0_reverse.data[8:16] = -5

    with watch(model := Attender().double(), when="f_gate.mean() < 0.1", every=4) as watcher:
        train(model, 9, {5: collapse})
    [capture] = watcher.captures
    debugger = reopened(capture)
    assert (capture.step, capture.origin) == (8, "condition")
    assert debugger.eval("op, direction") == ("f_gate", "reverse")
    assert_same_gradients(debugger, model.rnn, 1e-10)


def exploding():
    """With h at 0, each step multiplies the gradient by about 1000."""
    lstm = nn.LSTM(2, 2, bias=False)
    nn.init.constant_(lstm.weight_hh_l0, 2000)
    return lstm


@pytest.mark.parametrize("frozen", [False, True])
def test_an_overflow_in_the_backward_pass_is_born_inside(frozen):
    lstm = exploding().requires_grad_(not frozen)
    with watch(lstm) as watcher:
        lstm(torch.zeros(30, 1, 2, requires_grad=frozen))[0][-1].sum().backward()
    [capture] = watcher.captures
    assert capture.origin == "inside"
    assert capture.debugger.eval("phase") == "backward"


def test_among_several_lstms_and_calls_the_birth_is_captured_and_not_its_consequence():
    model = nn.ModuleDict({"below": nn.LSTM(2, 2), "above": exploding()})
    with watch(model) as watcher:
        x = model.below(torch.ones(30, 1, 2))[0]
        x = x - x.detach()
        sum(model.above(part)[0][-1].sum() for part in (x[:2], x, x[:3])).backward()
    [capture] = watcher.captures
    assert capture.origin == "inside"
    assert "above, in step 0 (its call 1)" in capture.report


def test_a_forward_nan_is_captured_at_its_first_lstm_though_backward_is_skipped():
    model, kept = nn.ModuleDict({"below": nn.LSTM(2, 2), "above": nn.LSTM(2, 2)}), []
    with watch(model) as watcher:
        for c0 in (0.0, NAN, 0.0):
            kept.append(model.above(model.below(torch.ones(3, 2), (torch.zeros(1, 2), torch.full((1, 2), c0)))[0]))
        assert [(each.module, each.origin) for each in watcher.captures] == [("below", "state")]
    assert "forward only" in watcher.captures[0].report


def test_the_first_call_with_a_nan_is_captured_though_a_later_ones_graph_dies_first():
    model = nn.ModuleList([nn.LSTM(2, 2) for _ in range(3)])
    with watch(model) as watcher:
        y = model[0](torch.full((3, 2), NAN))[0]
        model[1](y)
        model[2](y)
    assert [each.module for each in watcher.captures] == ["0"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_an_infinity_that_the_gates_hide_is_captured_at_once(mode):
    lstm, x = nn.LSTM(2, 3).eval(), torch.ones(4, 1, 2)
    x[2, 0, 1] = torch.inf
    with watch(lstm) as watcher, mode():
        assert lstm(x)[0].isfinite().all()
        assert "step 2, feature 1" in watcher.captures[0].report


def test_the_input_and_the_weights_are_those_of_the_call():
    lstm, x = nn.LSTM(2, 3), torch.ones(4, 1, 2)
    with watch(lstm, when="x.max() == 2") as watcher:
        lstm(x)
        lstm.weight_hh_l0.data.fill_(0.25)
        kept = lstm(x.mul_(2))
        lstm.weight_hh_l0.data.fill_(7)
        x.zero_()
    debugger = watcher.captures[0].debugger
    assert (debugger.eval("W_f[:, :3]") == 0.25).all()
    debugger.run("goto end")
    np.testing.assert_allclose(debugger.eval("y_pred")[0], kept[0].detach()[:, 0], atol=1e-6)


def test_a_nan_loss_with_a_finite_gradient_is_found_by_check():
    with watch(lstm := nn.LSTM(2, 3)) as watcher:
        loss = (lstm(torch.ones(4, 1, 2))[0] - 2).log().sum()
        loss.backward()
        assert not watcher.captures
        watcher.check(loss)
    assert watcher.captures[0].origin == "loss"
    assert_same_gradients(watcher.captures[0].debugger, lstm, 1e-5)


@pytest.mark.parametrize(("culprit", "origin"), [("weight", "unreproduced"), ("input", "elsewhere")])
def test_a_nan_that_the_replay_does_not_have_is_said_to_be_so(culprit, origin):
    lstm, x = nn.LSTM(2, 3), torch.ones(4, 1, 2, requires_grad=True)
    with watch(lstm) as watcher:
        (lstm(x)[0].sum() + (0 * (x if culprit == "input" else lstm.weight_hh_l0)).sqrt().sum()).backward()
    assert watcher.captures[0].origin == origin
    assert "stays finite" in watcher.captures[0].report


@pytest.mark.parametrize("form", ["time first", "batch first", "unbatched", "packed"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 2e-5)])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_dropout_is_replayed_with_pytorchs_masks(form, dtype, tolerance, bidirectional):
    lstm = nn.LSTM(2, 5, 3, dropout=0.4, batch_first=form == "batch first", bidirectional=bidirectional, dtype=dtype)
    x = torch.randn(4, 3, 2, dtype=dtype)
    x = {"unbatched": x[0], "packed": pack_padded_sequence(x, [2, 4, 3], enforce_sorted=False)}.get(form, x)
    with watch(lstm, when="h.max() < 100") as watcher:
        lstm(x)[1][0].sum().backward()
    assert_same_gradients(reopened(watcher.captures[0]), lstm, tolerance)
    assert "differs" not in watcher.captures[0].report


def test_dropout_whose_masks_are_unknown_is_never_passed_over_in_silence(monkeypatch):
    monkeypatch.setattr(watch, "_keep_random_state", lambda self: None)  # as on a GPU
    with watch(lstm := nn.LSTM(2, 8, 2, dropout=0.5), when="h.max() < 100") as watcher:
        lstm(torch.ones(4, 3, 2))[0].sum().backward()
    assert "no dropout" in str(Debugger().run(f"source {shlex.quote(str(watcher.captures[0].path))}"))
    assert "differs from PyTorch's" in watcher.captures[0].report


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_replays_in_float32_and_says_so(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    lstm = nn.LSTM(2, 8).to(dtype)
    with watch(lstm, when="norm(dh) > 0") as watcher, torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        with torch.autocast("cpu", enabled=autocast):
            y = lstm(torch.ones(4, 3, 2, dtype=dtype))[0]
        y.sum().backward()
    assert "bfloat16" in watcher.captures[0].report
    assert_same_gradients(reopened(watcher.captures[0]), lstm.float(), 0.1)


def test_a_float16_overflow_is_born_inside_and_can_be_let_pass():
    lstm = nn.LSTM(2, 3).half()
    with watch(lstm) as strict, watch(lstm, nan="forward") as lenient:
        y = lstm(torch.ones(50, 8, 2).half())[0]
        y.backward(torch.full_like(y, 20_000))
    assert strict.captures[0].origin == "inside"
    assert "GradScaler" in strict.captures[0].report
    assert not lenient.captures
