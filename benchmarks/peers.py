"""Other ways to train the same model and stop on `f_gate.mean() < 0.1` or a NaN.

Each takes the workload's data and first weights and returns a function that runs one iteration and gives its loss.
"""

from itertools import count

import numpy as np
import torch

from benchmarks.workloads import BATCHES, LR


class Stopped(Exception):
    pass


def _batches(workload, convert=np.asarray):
    x, y = (np.split(array.swapaxes(0, 1), BATCHES, axis=1) for array in workload.data())
    pairs = [(convert(np.ascontiguousarray(a)), convert(np.ascontiguousarray(b))) for a, b in zip(x, y, strict=True)]
    return (pairs[n % BATCHES] for n in count())


def textbook_numpy(workload, weights):
    """One fused matrix for the gates, a cache of each step, and checks written inline."""
    W, b, W_out, b_out = (weights[name].T.copy() for name in ("W", "b", "W_out", "b_out"))
    batches, H = _batches(workload), workload.hidden

    def sigmoid(z):
        return 1 / (1 + np.exp(-z))

    def iteration():
        x, y = next(batches)
        h = c = np.zeros((workload.batch, H), x.dtype)
        cache, outputs = [], []
        for x_t in x:
            hx = np.concatenate([h, x_t], axis=1)
            z = hx @ W + b
            f, i, g, o = (
                sigmoid(z[:, :H]),
                sigmoid(z[:, H : 2 * H]),
                np.tanh(z[:, 2 * H : 3 * H]),
                sigmoid(z[:, 3 * H :]),
            )
            if f.mean() < 0.1:
                raise Stopped
            c_prev, c = c, f * c + i * g
            c_act = np.tanh(c)
            h = o * c_act
            if not np.isfinite(h).all():
                raise Stopped
            cache.append((hx, f, i, g, o, c_prev, c_act))
            outputs.append(h)
        hs = np.stack(outputs)
        error = hs @ W_out + b_out - y
        dy = 2 * error / error.size
        dhs, dW, db = dy @ W_out.T, np.zeros_like(W), np.zeros_like(b)
        dh_next = dc_next = np.zeros_like(h)
        for (hx, f, i, g, o, c_prev, c_act), dh_above in zip(reversed(cache), dhs[::-1], strict=True):
            dh = dh_above + dh_next
            dc = dh * o * (1 - c_act**2) + dc_next
            blocks = dc * c_prev * f * (1 - f), dc * g * i * (1 - i), dc * i * (1 - g**2), dh * c_act * o * (1 - o)
            dz = np.concatenate(blocks, axis=1)
            if not np.isfinite(dz).all():
                raise Stopped
            dW += hx.T @ dz
            db += dz.sum(axis=0)
            dh_next, dc_next = dz @ W[:H].T, dc * f
        dW_out = hs.reshape(-1, H).T @ dy.reshape(-1, 1)
        for parameter, gradient in (W, dW), (b, db), (W_out, dW_out), (b_out, dy.sum(axis=(0, 1))):
            parameter -= LR * gradient
        return float(np.mean(error**2))

    return iteration


def _torch_training(workload, parameters, predict):
    batches, optimizer = _batches(workload, torch.from_numpy), torch.optim.SGD(parameters, LR)

    def iteration():
        x, y = next(batches)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(predict(x), y)
        if not loss.isfinite():
            raise Stopped
        loss.backward()
        optimizer.step()
        return loss.item()

    return iteration


def unrolled_pytorch(workload, weights, find_nan=False):
    """The cell written out, so that an `if` can see the gate. Only anomaly detection says where a NaN is born."""
    W, b, W_out, b_out = (torch.tensor(weights[name], requires_grad=True) for name in ("W", "b", "W_out", "b_out"))

    def predict(x):
        h = c = x.new_zeros(workload.batch, workload.hidden)
        outputs = []
        for x_t in x:
            z_f, z_i, z_g, z_o = torch.nn.functional.linear(torch.cat([h, x_t], dim=1), W, b).chunk(4, dim=1)
            f = z_f.sigmoid()
            if f.mean() < 0.1:
                raise Stopped
            c = f * c + z_i.sigmoid() * z_g.tanh()
            h = z_o.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.nn.functional.linear(torch.stack(outputs), W_out, b_out)

    iteration = _torch_training(workload, [W, b, W_out, b_out], predict)

    def with_anomaly_detection():
        with torch.autograd.set_detect_anomaly(True):
            return iteration()

    return with_anomaly_detection if find_nan else iteration


def fused_pytorch(workload, weights):
    """`torch.nn.LSTM`, which shows no gates."""
    dtype, H = getattr(torch, workload.dtype), workload.hidden
    lstm, head = torch.nn.LSTM(workload.inputs, H, dtype=dtype), torch.nn.Linear(H, 1, dtype=dtype)
    W, b = (torch.tensor(weights[name]).unflatten(0, (4, H))[[1, 0, 2, 3]].flatten(0, 1) for name in ("W", "b"))
    lstm.load_state_dict({"weight_hh_l0": W[:, :H], "weight_ih_l0": W[:, H:], "bias_ih_l0": b, "bias_hh_l0": 0 * b})
    head.load_state_dict({"weight": torch.tensor(weights["W_out"]), "bias": torch.tensor(weights["b_out"])})
    trained = [lstm.weight_hh_l0, lstm.weight_ih_l0, lstm.bias_ih_l0, *head.parameters()]
    return _torch_training(workload, trained, lambda x: head(lstm(x)[0]))


def bare_products(workload, weights):
    """The matrix products of an iteration and nothing else."""
    W, H, columns = weights["W"], workload.hidden, workload.steps * workload.batch
    W_h_transposed = W[:, :H].T.copy()
    hx, z, dh = (np.ones((rows, workload.batch), W.dtype) for rows in (W.shape[1], 4 * H, H))
    all_dz, all_hx = np.ones((4 * H, columns), W.dtype), np.ones((W.shape[1], columns), W.dtype)

    def iteration():
        for _ in range(workload.steps):
            np.dot(W, hx, z)
        for _ in range(workload.steps):
            np.dot(W_h_transposed, z, dh)
        np.dot(all_dz, all_hx.T)

    return iteration
