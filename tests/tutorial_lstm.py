"""An LSTM as tutorials write it, one sample and one column vector at a time, with their slips built in."""

import numpy as np


def problem(seed=0, samples=2, steps=6, inputs=3, hidden=5, outputs=2):
    random = np.random.default_rng(seed)
    weights = {f"W_{gate}": random.normal(0, 0.5, (hidden, hidden + inputs)) for gate in "figo"}
    weights |= {f"b_{gate}": random.normal(0, 0.5, (hidden, 1)) for gate in "figo"}
    weights |= {"W_out": random.normal(0, 0.5, (outputs, hidden)), "b_out": random.normal(0, 0.5, (outputs, 1))}
    return weights, random.normal(size=(samples, steps, inputs)), random.normal(size=(samples, steps, outputs))


def run(weights, xs, ys, slip="", dtype=np.float64):
    """Every tensor by its name in the debugger. The loss is half the summed squares."""
    p = {name: value.astype(dtype) for name, value in weights.items()}
    hidden = len(p["W_f"])
    if slip == "torch's order":
        p["W_f"], p["W_i"], p["b_f"], p["b_i"] = p["W_i"], p["W_f"], p["b_i"], p["b_f"]
    if slip == "onnx's order":
        for kind in "Wb":
            blocks = [p[f"{kind}_{gate}"] for gate in "ifgo"]
            p |= {f"{kind}_{gate}": block for gate, block in zip("iofg", blocks, strict=True)}
    for gate in "figo":
        if slip == "transposed":
            p[f"W_{gate}"][:, :hidden] = p[f"W_{gate}"][:, :hidden].T.copy()
        if slip == "converted for [x, h]":
            p[f"W_{gate}"] = np.hstack([p[f"W_{gate}"][:, hidden:], p[f"W_{gate}"][:, :hidden]])
        p[f"b_{gate}"] *= {"no bias": 0, "bias twice": 2, "half the bias": 0.5}.get(slip, 1)
    p["b_f"] += {"forget + 1": 1, "forget - 1": -1, "forget + 2": 2}.get(slip, 0)

    grads = {name: np.zeros_like(value) for name, value in p.items()}
    samples = [_sample(p, grads, x.astype(dtype), y.astype(dtype), slip) for x, y in zip(xs, ys, strict=True)]
    tensors = {name: np.array([each[name] for each in samples])[..., 0] for name in samples[0]}
    tensors["loss"] = np.sum((tensors["y_pred"] - ys.astype(dtype)) ** 2) / 2
    return tensors | {f"d{name}": value for name, value in grads.items()}


def _sample(p, total, xs, ys, slip):
    hidden, steps = len(p["W_f"]), len(xs)
    slope = {"keras 2 gates": 0.2, "keras 3 gates": 1 / 6, "steep gates": 0.25}.get(slip)

    def sigmoid(z):
        return np.clip(slope * z + 0.5, 0, 1) if slope else 1 / (1 + np.exp(-z))

    def dsigmoid(y):
        if slip in ("activated twice", "sigmoid twice"):
            y = sigmoid(y)
        return slope * ((y > 0) & (y < 1)) if slope else y * (1 - y)

    def dtanh(y):
        return 1 - (np.tanh(y) if slip == "activated twice" else y) ** (1 if slip == "no square" else 2)

    h = c = np.zeros((hidden, 1), xs.dtype)
    caches, seen = [], {}
    for t in range(steps):
        if slip == "reset each step" or (slip == "reset each chunk" and t % 3 == 0):
            h, c = np.zeros_like(h), np.zeros_like(c)
        x, c_prev = xs[t][:, None], c
        concat = np.vstack([x, h] if slip == "x first" else [h, x])
        f, i, o = (sigmoid(p[f"W_{gate}"] @ concat + p[f"b_{gate}"]) for gate in "fio")
        g = np.tanh(p["W_g"] @ concat + p["b_g"])
        c = f * c + ((1 - f) if slip == "coupled gates" else i) * g
        h = o * (c if slip == "no tanh on c" else np.tanh(c))
        y = p["W_out"] @ h + p["b_out"]
        if slip == "stale h":
            concat = np.vstack([h, x])
        caches.append((concat, f, i, g, o, c, c if slip == "stale c" else c_prev))
        for name, value in {"f_gate": f, "i_gate": i, "g_gate": g, "o_gate": o, "c": c, "h": h, "y_pred": y}.items():
            seen.setdefault(name, []).append(value)

    grads = {name: np.zeros_like(value) for name, value in p.items()}
    dh_next = dc_next = np.zeros_like(h)
    for t in reversed(range(steps)):
        concat, f, i, g, o, c, c_prev = caches[-1 if slip == "last cache" else t]
        dy = (seen["y_pred"][t] - ys[t][:, None]) * (slip != "last loss" or t == steps - 1)
        if slip == "mean loss":
            dy = dy / steps
        if slip == "all overwritten":
            grads = {name: np.zeros_like(value) for name, value in p.items()}
        grads["W_out"] += dy @ seen["h"][t].T
        grads["b_out"] += dy
        dh = p["W_out"].T @ dy + (0 if slip == "no dh carry" else dh_next)
        dc = dh * o * dtanh(np.tanh(c)) + (0 if slip == "no dc carry" else dc_next)
        dz = {"f": dc * c_prev * dsigmoid(f), "i": dc * g * dsigmoid(i), "g": dc * i * dtanh(g)}
        dz["o"] = dh * np.tanh(c) * dsigmoid(o)
        dconcat = 0
        for gate in "figo":
            keep = slip != "overwritten"
            grads[f"W_{gate}"] = keep * grads[f"W_{gate}"] + dz[gate] @ concat.T
            grads[f"b_{gate}"] = keep * grads[f"b_{gate}"] + dz[gate]
            dconcat = dconcat + p[f"W_{gate}"].T @ dz[gate]
        dh_next = dconcat[-hidden:] if slip == "x first" else dconcat[:hidden]
        if slip == "backward not transposed":
            dh_next = sum(p[f"W_{gate}"][:, :hidden] @ dz[gate] for gate in "figo")
        dc_next = dc if slip == "carry without f" else dc * f
        for name, value in {"dh": dh, "dc": dc, "dz_f": dz["f"], "dc_prev": dc_next, "dh_prev": dh_next}.items():
            seen.setdefault(name, []).insert(0, value)
    for name in total:
        total[name] += grads[name]
    return seen
