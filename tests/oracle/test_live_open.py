"""`from_torch` against PyTorch itself."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lstmdbg import LstmdbgError, from_torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def first(debugger, op="y_pred"):
    debugger.run(f"goto iteration=0 op={op}")
    return debugger.eval(op)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=0, atol=1e-10, strict=True)


def left_out(debugger):
    return "\n".join(note.text for note in debugger.shell.session.problem.notes if note.kind == "left out")


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@settings(max_examples=30)
@given(
    st.fixed_dictionaries(
        {"num_layers": st.integers(1, 2), "proj_size": st.sampled_from([0, 2])}
        | dict.fromkeys(["batch_first", "bidirectional", "bias"], st.booleans())
    ),
    st.integers(1, 3),
    st.integers(1, 3),
    st.booleans(),
)
def test_an_lstm_gives_its_output_and_loss_in_either_layout(options, samples, steps, unbatched):
    lstm = nn.LSTM(3, 4, **options).double()
    x = randn(steps, 3) if unbatched else randn(samples, steps, 3) if lstm.batch_first else randn(steps, samples, 3)
    state = tuple(torch.randn_like(each) for each in lstm(x)[1])
    y = lstm(x, state)[0]
    targets = torch.randn_like(y)
    debugger = from_torch(lstm, (x, state), targets)
    np.testing.assert_array_equal(first(from_torch(lstm, x, hx=state)), first(debugger))
    assert_close(first(debugger), y[None] if unbatched else y if lstm.batch_first else y.transpose(0, 1))
    assert_close(first(debugger, "loss"), nn.functional.mse_loss(y, targets))


class Classifier(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embed, self.drop = nn.Embedding(11, 6), nn.Dropout(0.0)
        self.rnn = nn.LSTM(6, 5, num_layers=2, bidirectional=True, batch_first=batch_first)
        self.out, self.spare = nn.Linear(10, 3), nn.Linear(10, 3)

    def forward(self, ids, lengths, every_step):
        packed = pack_padded_sequence(self.drop(self.embed(ids)), lengths, self.rnn.batch_first, enforce_sorted=False)
        y, (h_n, _) = self.rnn(packed)
        return self.out(pad_packed_sequence(y, self.rnn.batch_first)[0] if every_step else torch.cat([*h_n[-2:]], 1))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("every_step", [True, False])
def test_30_adam_iterations_of_a_stacked_bidirectional_packed_model_with_clipping(batch_first, every_step):
    model, lengths = Classifier(batch_first).double(), torch.tensor([3, 7, 1, 5, 7, 2])
    ids, real = torch.randint(11, (6, 7)), torch.arange(7) < lengths[:, None]
    if not batch_first:
        ids, real = ids.T, real.T
    labels = torch.randint(3, ids.shape if every_step else (6,))
    debugger = from_torch(model, (ids, lengths, every_step), labels, optimizer="adam", lr=0.02, clip=0.2, iterations=30)

    optimizer, losses, norms = torch.optim.Adam(model.parameters(), lr=0.02), [], []
    for _ in range(30):
        optimizer.zero_grad()
        logits = model(ids, lengths, every_step)
        loss = nn.functional.cross_entropy(*((logits[real], labels[real]) if every_step else (logits, labels)))
        loss.backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.2))
        optimizer.step()
        losses.append(loss)

    debugger.run("continue")
    assert min(norms) < 0.2 < max(norms)
    assert losses[-1] < losses[0] / 2
    assert_close(debugger.eval("history(loss)"), torch.stack(losses))
    assert_close(debugger.eval("history(grad_norm)"), torch.stack(norms))
    assert "spare" in left_out(debugger)


class Wired(nn.Module):
    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            self.add_module(name, part.double())

    def forward(self, x):
        return self.wiring(self, x)


def with_head(wiring):
    return Wired(wiring, rnn=nn.LSTM(3, 4, batch_first=True, bidirectional=True), fc=nn.Linear(8, 2))


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.fc(m.rnn(x)[0]),
        lambda m, x: m.fc(m.rnn(x)[0].reshape(-1, 8)).view(5, 6, 2).relu(),
        lambda m, x: m.fc(m.rnn(x)[0][:, -1]).sigmoid(),
        lambda m, x: m.fc(torch.cat([*m.rnn(x)[1][0]], 1)).softmax(1),
    ],
)
def test_the_head_its_readout_and_its_activation_are_seen(wiring):
    model, x = with_head(wiring), randn(5, 6, 3)
    debugger = from_torch(model, x.numpy())
    assert_close(first(debugger), model(x))
    assert not left_out(debugger)


def test_a_linear_layer_that_only_fits_is_no_head(capsys):
    model, x = with_head(lambda m, x: m.fc(m.rnn(x)[0].mean(1))), randn(5, 6, 3)
    assert_close(first(from_torch(model, x)), model.rnn(x)[0])
    assert "left out: the head" in capsys.readouterr().err


def test_what_follows_the_head_is_said_to_be_left_out():
    model, x = with_head(lambda m, x: 2 * m.fc(m.rnn(x)[0])), randn(5, 6, 3)
    debugger = from_torch(model, x)
    assert_close(first(debugger), model(x) / 2)
    assert "what the model does after fc" in left_out(debugger)


def test_layers_in_front_give_the_input_and_the_model_stays_as_it_was():
    def wiring(m, x):
        return m.rnn(m.norm(m.conv(x + 0 * torch.randn_like(x))).permute(2, 0, 1))[0]

    model, x = Wired(wiring, conv=nn.Conv1d(2, 3, 2), norm=nn.BatchNorm1d(3), rnn=nn.LSTM(3, 4)), randn(5, 2, 7)
    before, random = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
    debugger = from_torch(model, x)
    assert model.norm.training
    assert torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_close(first(debugger), model.eval()(x).transpose(0, 1))
    assert "conv, norm" in left_out(debugger)


def test_a_cell_bare_and_in_a_loop():
    def loop(m, x):
        states = [None]
        for step in x.unbind(1):
            states.append(m.cell(step, states[-1]))
        return torch.stack([m.fc(h) for h, _ in states[1:]], 1)

    model, x = Wired(loop, cell=nn.LSTMCell(3, 4), fc=nn.Linear(4, 2)), randn(5, 6, 3)
    assert_close(first(from_torch(model, x)), model(x))
    assert_close(model.fc(torch.tensor(first(from_torch(model.cell, x)))).detach().numpy(), model(x))
    state = randn(5, 4), randn(5, 4)
    assert_close(first(from_torch(model.cell, (x[:, 0], state)))[:, 0], model.cell(x[:, 0], state)[0])


def test_several_lstms_are_chosen_or_stacked():
    state = randn(1, 5, 2), randn(1, 5, 2)
    parts = {"one": nn.LSTM(3, 4), "two": nn.LSTM(4, 2)}
    model, x = Wired(lambda m, x: m.two(m.one(x)[0], hx=state)[0], **parts), randn(6, 5, 3)
    with pytest.raises(LstmdbgError, match="2 LSTMs: one, two"):
        from_torch(model, x)
    for module in ("two", "one,two"):
        assert_close(first(from_torch(model, x, module=module)), model(x).transpose(0, 1))
    with pytest.raises(LstmdbgError, match="one does not feed two"):
        from_torch(Wired(lambda m, x: m.two(m.one(x)[0].relu()), **parts), x, module="one,two")


def test_dropout_follows_the_mode_and_its_masks_are_said_to_differ():
    lstm, x = nn.LSTM(3, 4, 2, dropout=0.5, batch_first=True).double(), randn(5, 6, 3)
    debugger = from_torch(lstm, x)
    assert debugger.eval("dropout") == 0.5
    assert "dropout masks" in left_out(debugger)
    assert_close(first(from_torch(lstm.eval(), x)), lstm(x)[0])


def test_a_normalised_weight_is_taken_as_it_acts():
    lstm = nn.utils.parametrizations.weight_norm(nn.LSTM(3, 4, batch_first=True).double(), "weight_hh_l0")
    x = randn(5, 6, 3)
    assert_close(first(from_torch(lstm, x)), lstm(x)[0])


def test_frozen_weights_are_said_to_train():
    model = with_head(lambda m, x: m.fc(m.rnn(x)[0]))
    model.fc.bias.requires_grad_(False)
    assert "freezing of fc.bias" in left_out(from_torch(model, randn(5, 6, 3), randn(5, 6, 2)))


def test_a_file_is_the_lstms_own_input(tmp_path):
    lstm, x = nn.LSTM(3, 4).double(), randn(5, 6, 3)
    np.save(tmp_path / "x.npy", x.numpy())
    assert_close(first(from_torch(lstm, tmp_path / "x.npy")), lstm(x.transpose(0, 1))[0].transpose(0, 1))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("model.pt", {}, "expected a torch.nn.Module, not str"),
        (nn.Sequential(nn.GRU(3, 4)), {}, r"holds no plain nn.LSTM or nn.LSTMCell; it has 0 \(GRU\)"),
        (nn.LSTM(2, 4), {}, "fails on x.*Expected 2, got 3"),
        (nn.LSTM(3, 4), {"hidden": 5}, "contradicts the weights"),
        (nn.LSTM(3, 4), {"optimiser": "adam"}, "did you mean optimizer"),
    ],
)
def test_bad_input_names_its_cause(model, options, message):
    with pytest.raises(LstmdbgError, match=message):
        from_torch(model, torch.zeros(5, 6, 3), **options)
