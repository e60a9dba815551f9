"""An LSTM as a student might write it, with a slip. Writes the handwritten_*.npz files beside this one."""

from pathlib import Path

import numpy as np

STEPS, UNITS, INPUTS = 4, 5, 2


def sigmoid(z: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-z))


def run(weights: dict[str, np.ndarray], xs: np.ndarray, ys: np.ndarray, slip: bool) -> dict[str, np.ndarray]:
    """One sequence, with half the summed squares of h - y as the loss."""
    h, c = np.zeros((2, UNITS))
    hs, cache = [], []
    for x in xs:
        joined, c_prev = np.concatenate([h, x]), c
        z_f, z_i, z_g, z_o = (weights[f"W_{gate}"] @ joined + weights[f"b_{gate}"] for gate in "figo")
        f, i, g, o = sigmoid(z_f), sigmoid(z_i), np.tanh(z_g), sigmoid(z_o)
        c = f * c_prev + i * g
        h = o * np.tanh(c)
        hs.append(h)
        cache.append((joined, c if slip else c_prev, f, i, g, o, c))  # the slip: the new c goes in as c_prev

    dW = {gate: np.zeros((UNITS, UNITS + INPUTS)) for gate in "figo"}
    dh_next, dc_next = np.zeros((2, UNITS))
    for t in reversed(range(STEPS)):
        joined, c_prev, f, i, g, o, c = cache[t]
        dh = hs[t] - ys[t] + dh_next
        dc = dh * o * (1 - np.tanh(c) ** 2) + dc_next
        dz = {
            "f": dc * c_prev * f * (1 - f),
            "i": dc * g * i * (1 - i),
            "g": dc * i * (1 - g**2),
            "o": dh * np.tanh(c) * o * (1 - o),
        }
        for gate in "figo":
            dW[gate] += np.outer(dz[gate], joined)
        dh_next, dc_next = sum(dz[gate] @ weights[f"W_{gate}"][:, :UNITS] for gate in "figo"), dc * f
    return {"h": np.array([hs])} | {f"dW_{gate}": dW[gate] for gate in "figo"}


if __name__ == "__main__":
    random = np.random.default_rng(0)
    weights = {f"W_{gate}": random.normal(0, 0.5, (UNITS, UNITS + INPUTS)) for gate in "figo"}
    weights |= {f"b_{gate}": random.normal(0, 0.5, UNITS) for gate in "figo"}
    xs, ys = random.normal(size=(STEPS, INPUTS)), random.uniform(-1, 1, (STEPS, UNITS))
    files = {
        "weights": weights,
        "data": {"x": xs[None], "y": ys[None]},
        "faulty": run(weights, xs, ys, slip=True),
        "mended": run(weights, xs, ys, slip=False),
    }
    for name, arrays in files.items():
        np.savez(Path(__file__).with_name(f"handwritten_{name}.npz"), **arrays)
