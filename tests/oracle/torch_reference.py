"""The model written again in PyTorch, with every named tensor kept for autograd."""

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "swish": F.silu,
    "softsign": F.softsign,
    "elu": F.elu,
    "hard_sigmoid": lambda z: (z / 6 + 0.5).clamp(0, 1),
}
HEADS = {"linear": lambda y: y, "relu": torch.relu, "sigmoid": torch.sigmoid, "softmax": lambda y: y.softmax(-1)}


class Reference:
    def __init__(self, network):
        self.network, self.parameters = network, {}
        for lane, cell in enumerate(network.cells):
            blocks = {"W": cell.W, "W_proj": cell.projection, "p": cell.peepholes}
            blocks |= {f"bias{n}": bias for n, bias in enumerate(cell.biases)}
            self._add(lane, blocks)
        self._add(0, {"W_embed": network.embedding, "W_out": network.W_out, "b_out": network.b_out})

    def _add(self, lane, blocks):
        for name, block in blocks.items():
            if block is not None:
                self.parameters[name, lane] = torch.tensor(block, requires_grad=True)

    def keep(self, name, lane, t, value):
        """An edit is an assignment in place; an edit of a gradient is a hook."""
        value = value.clone() if value.requires_grad else value.clone().requires_grad_()
        if (name, lane, t) in self.edits:
            value = value.clone()
            index, new = self.edits[name, lane, t]
            value[index] = new
        if (f"d{name}", lane, t) in self.edits:
            index, new = self.edits[f"d{name}", lane, t]
            value.register_hook(lambda grad: grad.index_put(tuple(map(torch.tensor, index)), grad.new_tensor(new)))
        value.retain_grad()
        self.seen[name, lane, t] = value
        return value

    def run_cell(self, lane, cell, inputs, mask, h, c):
        act = {gate: ACTIVATIONS[each.name] for gate, each in cell.activations.items()}
        bias = sum(self.parameters[f"bias{n}", lane] for n in range(len(cell.biases)))
        peep = self.parameters.get(("p", lane), torch.zeros(3, 1))
        states, times = {}, range(inputs.shape[1])
        for t in reversed(times) if cell.reverse else times:

            def keep(name, value, t=t):
                return self.keep(name, lane, t, value)

            real = mask[:, t, None]
            x, h_prev, c_prev = keep("x", inputs[:, t] * real), keep("h_prev", h), keep("c_prev", c)
            z_f, z_i, z_g, z_o = (torch.cat([h_prev, x], 1) @ self.parameters["W", lane].T + bias).chunk(4, 1)
            f = keep("f_gate", act["f"](keep("z_f", z_f + peep[0] * c_prev)))
            i = keep("i_gate", act["i"](keep("z_i", z_i + peep[1] * c_prev)))
            g, z_o = keep("g_gate", act["g"](keep("z_g", z_g))), keep("z_o", z_o)
            c = keep("c", torch.where(real, keep("c_keep", f * c_prev) + keep("c_write", i * g), c_prev))
            o = keep("o_gate", act["o"](z_o + peep[2] * c))
            h = o * keep("c_act", act["c"](c))
            if cell.projection is not None:
                h = keep("h_cell", h) @ self.parameters["W_proj", lane].T
            h = states[t] = keep("h", torch.where(real, h, h_prev))
        return torch.stack([states[t] for t in times], 1), (h, c)

    def loss(self, name, x, y, mask, states, dropout, edits):
        self.seen, self.edits, self.final_states = {}, edits, []
        signal, lane = (x if x.is_floating_point() else self.parameters["W_embed", 0][x * mask]), 0
        for depth, layer in enumerate(self.network.layers):
            inputs, outputs = signal * dropout.get(depth, 1), []
            for cell in layer.cells:
                hs, final = self.run_cell(lane, cell, inputs, mask, *states[lane])
                started = (mask.flip(1).cumsum(1).flip(1) if cell.reverse else mask.cumsum(1)) > 0
                outputs.append(hs * (started if layer.hold_output else mask)[..., None])
                self.final_states.append(final)
                lane += 1
            signal = merge(layer.merge, outputs)
        if self.network.readout == "final":
            signal = merge(layer.merge, [h for h, _ in self.final_states[-len(layer.cells) :]])
        elif self.network.readout == "last":
            signal = signal[:, -1]
        logits = signal @ self.parameters["W_out", 0].T + self.parameters["b_out", 0]
        y_pred = self.keep("y_pred", 0, None, HEADS[self.network.head](logits))
        if self.network.readout == "all":
            y_pred, y = y_pred[mask], y[mask]
        if name == "ce":
            return F.nll_loss(y_pred.log(), y) if self.network.head == "softmax" else F.cross_entropy(y_pred, y)
        if name == "sse":
            return F.mse_loss(y_pred, y, reduction="sum") / 2
        return {"mse": F.mse_loss, "bce": F.binary_cross_entropy}[name](y_pred, y)


def merge(how, outputs):
    if how == "concat":
        return torch.cat(outputs, -1)
    return {"sum": torch.sum, "ave": torch.mean, "mul": torch.prod}[how](torch.stack(outputs), 0)


def optimizer_for(training, parameters):
    common = {"lr": training.lr, "weight_decay": training.weight_decay}
    if training.optimizer == "adam":
        return torch.optim.Adam(parameters, eps=training.eps, **common)
    if training.optimizer == "rmsprop":
        return torch.optim.RMSprop(parameters, eps=training.eps, momentum=training.momentum, **common)
    return torch.optim.SGD(parameters, momentum=training.momentum, **common)
