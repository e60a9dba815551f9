"""Shared by the tests of reading and writing weights."""

import numpy as np

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.weights import read_weights
from lstmdbg.model.dataset import Dataset
from lstmdbg.model.engine import Engine
from lstmdbg.model.training import Training


def forward(network, x, dtype=np.float64, **dataset):
    """One finished iteration over all of x."""
    engine = Engine(network, Dataset(x, **dataset), dtype)
    iteration = engine.begin(0, engine.initial, Training(batch=len(x)))
    iteration.finish()
    return iteration


def predict(loaded, x, **dataset):
    stored = {"h0": loaded.h0, "c0": loaded.c0}
    states = {
        name: [np.broadcast_to(state, (len(x), state.shape[1])) for state in given]
        for name, given in stored.items()
        if given is not None
    }
    return forward(loaded.network, x, loaded.dtype, mask_value=loaded.mask_value, **states | dataset).head.y_pred


def assert_matches(ours, theirs):
    """To 1e-10 in float64; in float32, to 1e-5 of the largest value."""
    theirs = theirs.detach().numpy() if hasattr(theirs, "detach") else np.asarray(theirs)
    assert ours.shape == theirs.shape
    tolerance = 1e-10 if ours.dtype == np.float64 else 1e-5 * max(np.abs(theirs).max(), 1e-3)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=False)


def said(loaded, kind):
    return "\n".join(note.text for note in loaded.notes if note.kind == kind)


def damaged(content, count, seed=0):
    """Copies of a file, in turn cut short and with a few bytes changed."""
    random = np.random.default_rng(seed)
    for _ in range(count // 2):
        yield content[: random.integers(len(content))]
        changed = np.frombuffer(content, np.uint8).copy()
        changed[random.integers(len(content), size=3)] = random.integers(256, size=3)
        yield changed.tobytes()


def assert_survives_damage(path, count=60):
    """Each damaged copy is refused with a message, or gives a network that runs."""
    refused = 0
    for content in damaged(path.read_bytes(), count):
        path.write_bytes(content)
        try:
            loaded = read_weights(path)
        except LstmdbgError:
            refused += 1
        else:
            with np.errstate(all="ignore"):
                y_pred = forward(loaded.network, np.zeros((1, 2), int)).head.y_pred
            assert y_pred.shape[-1] == loaded.network.outputs
    assert refused >= count // 2
