"""Every named tensor and gradient against PyTorch's autograd, through training and edits."""

import numpy as np
import pytest
import torch

from lstmdbg import Debugger
from tests.oracle.torch_reference import Reference, optimizer_for
from tests.setups import cells_of, rough_debugger

FORWARD = [
    "x",
    "z_f",
    "z_i",
    "z_g",
    "z_o",
    "f_gate",
    "i_gate",
    "g_gate",
    "o_gate",
    "c_keep",
    "c_write",
    "c",
    "c_act",
    "h",
]
WITH_GRADIENT = [name for name in FORWARD if name not in ("c_keep", "c_write", "c_act")]


def assert_close(ours, theirs, what):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-10, atol=1e-10, err_msg=what)


def reference_loss(dbg, reference, carried, edits):
    """The same batch and dropout masks, which are inputs and not results."""
    view = dbg.shell.session.view()
    run, dataset = view.run, view.engine.dataset
    mask = torch.tensor(dbg.eval("seq(mask, layer=0)"))
    given = [
        (torch.tensor(h[run.rows]), torch.tensor(c[run.rows])) for h, c in zip(dataset.h0, dataset.c0, strict=True)
    ]
    states = [(h[: run.batch].detach(), c[: run.batch].detach()) for h, c in carried] or given
    dropout = {depth: torch.tensor(dbg.eval(f"seq(dropout_mask, layer={depth})")) for depth in run.dropout_masks}
    x, y = torch.tensor(dataset.x[run.rows]), torch.tensor(dataset.y[run.rows])
    return reference.loss(run.training.loss, x, y, mask, states, dropout, edits)


def check_tensors(dbg, reference, loss):
    assert_close(dbg.eval("loss"), loss, "loss")
    for (name, lane, t), theirs in reference.seen.items():
        where = cells_of(dbg)[lane][1] + ("" if t is None else f", t={t}")
        assert_close(dbg.eval(f"at({name}, {where})"), theirs, f"{name} {where}")
        if name in (*WITH_GRADIENT, "h_prev", "c_prev", "y_pred"):
            gradient = torch.zeros_like(theirs) if theirs.grad is None else theirs.grad
            assert_close(dbg.eval(f"at(d{name}, {where})"), gradient, f"d{name} {where}")


def check_parameters(dbg, reference, prefix):
    for (name, lane), parameter in reference.parameters.items():
        theirs = parameter.grad if prefix else parameter
        if name.startswith("bias") and not prefix:
            theirs = sum(
                each for key, each in reference.parameters.items() if key in (("bias0", lane), ("bias1", lane))
            )
        blocks = {"W": "figo", "b": "figo", "p": "fio"}.get(family := name[0] if name.startswith("bias") else name)
        names = [f"{family}_{gate}" for gate in blocks] if blocks else [name]
        ours = np.concatenate([dbg.eval(f"at({prefix}{each}, {cells_of(dbg)[lane][1]})") for each in names])
        assert_close(ours.reshape(theirs.shape), theirs, prefix + name)


def go_to_last_gradient(dbg, iteration):
    dbg.run(f"goto iteration={iteration} op=dW")


@pytest.mark.parametrize("seed", range(60))
def test_training_matches(seed):
    dbg = rough_debugger(seed)
    problem = dbg.shell.session.problem
    reference, training, carried = Reference(problem.network), problem.training, []
    parameters = list(reference.parameters.values())
    optimizer = optimizer_for(training, parameters)
    for iteration in range(3):
        go_to_last_gradient(dbg, iteration)
        if not training.stateful or iteration % -(-problem.dataset.samples // training.batch) == 0:
            carried = []
        optimizer.zero_grad()
        loss = reference_loss(dbg, reference, carried, {})
        loss.backward()
        carried = reference.final_states
        check_tensors(dbg, reference, loss)
        check_parameters(dbg, reference, "d")
        assert_close(dbg.eval("grad_norm"), torch.nn.utils.get_total_norm([p.grad for p in parameters]), "grad_norm")
        if training.clip:
            torch.nn.utils.clip_grad_norm_(parameters, training.clip)
        if training.clip_value:
            torch.nn.utils.clip_grad_value_(parameters, training.clip_value)
        optimizer.step()
        dbg.run("goto op=update")
        check_parameters(dbg, reference, "d")
        check_parameters(dbg, reference, "")


EDITABLE = [
    *FORWARD,
    "y_pred",
    "dy_pred",
    "dh",
    "dc",
    "dz_f",
    "dz_o",
    "df_gate",
    "dg_gate",
    "do_gate",
    "dc_prev",
    "dh_prev",
    "dx",
]


@pytest.mark.parametrize("name", EDITABLE)
@pytest.mark.parametrize("seed", range(4))
def test_an_edit_is_an_assignment_in_place(name, seed):
    seed += 100 + 8 * EDITABLE.index(name)
    fixed = {"peepholes": False} if name == "dz_o" else {}  # with them dz_o also feeds dc, which a hook on z_o misses
    dbg, random = rough_debugger(seed, **fixed), np.random.default_rng(seed)
    go_to_last_gradient(dbg, 0)
    cells, edits = cells_of(dbg), {}
    for edited in name, random.choice(FORWARD):
        lane, where = cells[random.integers(len(cells))]
        t = int(random.choice(np.flatnonzero(dbg.eval("seq(mask)[0]"))))
        key = (edited, 0, None) if edited.endswith("y_pred") else (edited, lane, t)
        index = (0,) * dbg.eval(f"at({edited}, {where}, t={t}).ndim")
        dbg.run(f"set at({edited}, {where}, t={t})[{index}] = 0.7")
        edits[key] = index, 0.7
    reference = Reference(dbg.shell.session.problem.network)
    loss = reference_loss(dbg, reference, [], edits)
    loss.backward()
    check_tensors(dbg, reference, loss)
    check_parameters(dbg, reference, "d")


@pytest.mark.parametrize("seed", range(12))
def test_matches_nn_lstm_itself(seed):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    inputs, hidden, steps, samples, layers = (int(n) for n in random.integers([1, 3, 1, 1, 1], [5, 8, 7, 5, 4]))
    options = {"bidirectional": seed % 2 == 1, "proj_size": 2 * (seed % 3 == 0), "bias": seed % 4 != 0}
    lstm = torch.nn.LSTM(inputs, hidden, layers, batch_first=True, dtype=torch.float64, **options)
    x = torch.randn(samples, steps, inputs, dtype=torch.float64, requires_grad=True)
    lengths = random.integers(1, steps + 1, samples)
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    output, _ = torch.nn.utils.rnn.pad_packed_sequence(lstm(packed)[0], batch_first=True, total_length=steps)
    dy = torch.randn_like(output)
    output.backward(dy)
    dbg = Debugger(weights=lstm.state_dict(), data={"x": x, "dy": dy, "lengths": lengths})
    dbg.run("continue")
    assert_close(dbg.eval("y_pred"), output, "y_pred")
    assert_close(sum(dbg.eval(f"seq(dx, {where})") for _, where in cells_of(dbg)[: 1 + seed % 2]), x.grad, "dx")
    theirs = torch.cat([lstm.weight_hh_l0.grad, lstm.weight_ih_l0.grad], 1)
    assert_close(dbg.eval("np.concatenate([dW_i, dW_f, dW_g, dW_o])"), theirs, "dW")
