"""Commands that say what is wrong. None of them changes the debugger."""

import re
from typing import Any

import numpy as np

from lstmdbg.commands.parsing import whole_number, words
from lstmdbg.commands.registry import command
from lstmdbg.commands.result import Result
from lstmdbg.commands.shell import Shell
from lstmdbg.debugger.expressions.expression import Expression
from lstmdbg.debugger.timeline import Timeline
from lstmdbg.debugger.view import View
from lstmdbg.errors import LstmdbgError
from lstmdbg.explain.flow import CellFlow
from lstmdbg.explain.flow import flow as follow_gradient
from lstmdbg.explain.gradcheck import gradcheck as check_gradients
from lstmdbg.explain.why import Explanation
from lstmdbg.explain.why import why as explain_element
from lstmdbg.explain.why.trace import Node
from lstmdbg.model.tensors import TENSORS
from lstmdbg.views.flow import flow_report
from lstmdbg.views.gradcheck import gradcheck_report, in_cell
from lstmdbg.views.why import goto_birth, term_label, why_report, write_label

_DEPTH = re.compile(r"(?:^|\s)depth\s*=\s*(\S*)$")
_DEFAULT_DEPTH = 2


@command("Explain", "why", "[ELEMENT | nan] [depth=N]", "expression")
def why(shell: Shell, text: str) -> Result:
    """Explain one number: its equation with the numbers in it, followed back `depth` ops (2 unless told).

    `why c[0, 3]` also splits a cell value into the writes that make it up, and `why f_gate[0, 3]` ranks the inputs that
    drive a gate. A NaN or an infinity is followed to its birth, in whatever iteration. `why at(h, t=2)[0, 1]` reaches
    another frame. Of several elements it takes the first that is not finite, or else the largest. Alone it explains
    the last op's result, and `why nan` the latest tensor that is not finite.

    `result` has `tensor`, `element`, `iteration`, `layer`, `direction`, `t`, `value`, `formula` and `origin`; `parts`,
    which sum to `total`, and their `labels`. `total` is the value, or for a gate or another activation its argument.
    In float32 and float16 the last part is the rounding.
    For c, `times`, `written` and `kept` go with the parts, oldest first. For a value that is not finite, `chain` lists
    the elements back to `birth`, and `goto` is the command that jumps there.
    """
    match, view = _DEPTH.search(text), shell.view()
    depth = whole_number(match[1], "a number of ops after depth=") if match else _DEFAULT_DEPTH
    target = text[: match.start()].strip() if match else text
    target = _latest_not_finite(view) if target == "nan" else target or _result_of_op(view)
    found = explain_element(view, Expression(target).node, depth)
    with np.errstate(all="ignore"):
        return Result(why_report(found, view.timeline), _why_data(found, view.timeline))


def _result_of_op(view: View) -> str:
    if view.place.op == "start":
        raise LstmdbgError("nothing has run yet; `step` or `next` first, then ask as in `why c[0, 3]`")
    return {"clip": "grad_norm", "update": "W"}.get(view.place.op, view.place.op)


def _latest_not_finite(view: View) -> str:
    names = [*([] if view.place.op == "start" else [_result_of_op(view)]), "loss", *reversed(TENSORS)]
    for layer, direction in [view.schedule.lanes[view.place.lane], *view.schedule.lanes]:
        cell = view.at(layer=layer, direction=direction)
        for name in filter(cell.has, names):
            if not np.isfinite(cell.tensor(name)).all():
                return f"at({name}, layer={layer}, direction={direction!r})"
    raise LstmdbgError("every tensor is finite here; `continue` and `reverse-continue` stop where a NaN is born")


def _node_data(node: Node, timeline: Timeline) -> dict[str, Any]:
    element, schedule = node.element, timeline.schedule(0)
    layer, direction = schedule.lanes[element.lane] if element.has_cell else (None, None)
    return {
        "tensor": element.name,
        "element": element.where,
        "iteration": element.position.iteration,
        "layer": layer,
        "direction": direction,
        "t": schedule.step_of(element.lane, element.step) if element.kind == "frame" else None,
        "value": node.value,
        "formula": node.rule.formula,
        "origin": "" if node.rule.groups else node.rule.note,
    }


def _why_data(found: Explanation, timeline: Timeline) -> dict[str, Any]:
    split, writes, rule = found.split, found.writes, found.split.rule
    parts, total = rule.values, float(rule.values.sum()) if rule.outer else split.value
    labels = [term_label(timeline, term, split.element) for term in rule.terms(range(len(parts)))]
    data = _node_data(found.root, timeline)
    if writes:
        parts, labels = np.array([each.part for each in writes]), [write_label(each) for each in writes]
        data |= {"times": [each.t for each in writes]}
        data |= {name: np.array([getattr(each, name) for each in writes]) for name in ("written", "kept")}
    elif not labels:
        parts, labels = np.array([total]), [rule.note]
    if timeline.engine.dtype != np.float64 and not found.chain:
        parts, labels = np.append(parts, total - parts.sum()), [*labels, "rounding"]
    chain = [_node_data(node, timeline) for node in found.chain]
    goto = goto_birth(timeline, found.chain[-1].element) if chain else None
    birth = chain[-1] if chain else None
    return data | {"parts": parts, "labels": labels, "total": total, "chain": chain, "birth": birth, "goto": goto}


@command("Explain", "flow", "[layer=N] [direction=forward|reverse]", "words")
def flow(shell: Shell, text: str) -> Result:
    """Show how the gradient travels back through time in this iteration, and where it dies.

    It works from any position. Without targets it puts a random gradient on the last h. The signal is the gradient
    that enters a cell at its last step, followed alone; it is dead once under 0.1% of it is left.

    `result` has, by t, the norms `dh` and `dc`, `signal`, `cell_share` (the rest goes through h) and `forget` (the mean
    gate); `half_life` by unit; `reach` in steps; `dies_at` (a t), `gate` and `cut_at` (a t, if one step cut it), or
    None; `seeded`; and all of these for each cell in `cells`.
    """
    given: dict[str, Any] = {}
    for name, _, value in (word.partition("=") for word in words(text)):
        if name not in ("layer", "direction"):
            raise LstmdbgError(f"flow takes layer= and direction=, not {name[:40]!r}")
        given[name] = whole_number(value, "a layer's number") if name == "layer" else value
    view = shell.session.view()
    lane, seeded = view.at(**given).place.lane, not view.engine.has_backward
    cells = follow_gradient(view)
    data = {**_flow_data(cells[lane]), "seeded": seeded, "cells": [_flow_data(cell) for cell in cells]}
    return Result(flow_report(cells, cells[lane], view.position.iteration, seeded), data)


def _flow_data(cell: CellFlow) -> dict[str, Any]:
    data = {name: value for name, value in vars(cell).items() if name != "death"}
    return data | dict(zip(("dies_at", "gate", "cut_at"), cell.death or (None,) * 3, strict=False))


@command("Explain", "gradcheck", "[all]", "words")
def gradcheck(shell: Shell, text: str) -> Result:
    """Check this iteration's backward pass against finite differences, block by block, in float64.

    It works from any position, and takes in custom activations and edits. A small model has every element checked; a
    larger one some, and each whole block along random directions, unless you ask for `all`. Edits of gradients are
    left out of the check, and it shows how far they move each block.

    `result` has `ok`; `error`, the largest relative one; `sampled`; `wrong`, the blocks that fail; `errors`, `verdicts`
    and `edit_effects` by block; and `activations`, those of f, i, g, o and c whose derivative is wrong.
    """
    if text not in ("", "all"):
        raise LstmdbgError(f"gradcheck takes `all` or nothing, not {text[:40]!r}")
    view = shell.session.view()
    check = check_gradients(view, everything=bool(text))
    blocks = {in_cell(block.name, block.lane, view.schedule.lanes): block for block in check.blocks}
    data = {
        "ok": check.ok,
        "error": float(np.max([block.worst.error for block in check.blocks])),
        "sampled": any(block.checked < block.size for block in check.blocks),
        "wrong": [name for name, block in blocks.items() if block.failed],
        "errors": {name: block.worst.error for name, block in blocks.items()},
        "verdicts": {name: block.verdict for name, block in blocks.items()},
        "edit_effects": {name: block.edit_effect for name, block in blocks.items()},
        "activations": list(dict.fromkeys(each.gate for each in check.derivatives)),
    }
    return Result(gradcheck_report(check, view.schedule.lanes, view.position.iteration), data)
