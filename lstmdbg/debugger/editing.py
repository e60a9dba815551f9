"""From the text of `set` and `pin` to an edit. Nothing here changes the debugger."""

import ast
import re
from typing import Any

import numpy as np

from lstmdbg.debugger.expressions import syntax
from lstmdbg.debugger.expressions.expression import Expression, check_index, travel_keywords
from lstmdbg.debugger.expressions.functions import as_array
from lstmdbg.debugger.timeline import Adjustment, Assignment, Pin, Position, slot_of
from lstmdbg.debugger.view import POSITION_NAMES, SETTING_NAMES, View
from lstmdbg.errors import LstmdbgError
from lstmdbg.model import access
from lstmdbg.model.arrays import Array
from lstmdbg.model.schedule import START
from lstmdbg.model.tensors import TENSORS, why_absent
from lstmdbg.settings import SETTINGS
from lstmdbg.wording import did_you_mean


def parse_assignment(text: str, example: str) -> tuple[ast.expr, ast.expr]:
    for match in re.finditer(r"\)(?=\s*[-+*/]?=(?!=))", text):  # Python cannot assign to at(...), only to a part of it
        if text.count("(", 0, match.end()) == text.count(")", 0, match.end()):
            text = f"{text[: match.end()]}[...]{text[match.end() :]}"
            break
    body = syntax.parse(text, mode="exec").body if "=" in text else []  # type: ignore[attr-defined]
    match body:
        case [ast.Assign([target], value)]:
            return target, value
        case [ast.AugAssign(target, symbol, value)]:
            return target, ast.BinOp(target, symbol, value)
    raise LstmdbgError(f"expected an assignment, as in: {example}")


def make_assignment(view: View, text: str) -> Assignment | Adjustment:
    target, value = parse_assignment(text, "set f_gate[0, 3] = 0.9")
    names_a_loss = ast.unparse(value).strip("'") in SETTINGS["loss"].type.choices  # `loss` is a tensor too
    if isinstance(target, ast.Name) and target.id in SETTINGS and (target.id not in TENSORS or names_a_loss):
        return _adjustment(view, f"set {text}", target.id, value)
    name, frame, indices = _resolve(view, target)
    current = np.asarray(frame.tensor(name))
    where, values = _patch(view, name, current.shape, current.dtype, indices, value)
    slot, step, op = slot_of(view.schedule, name, frame.place.lane, frame.place.step)
    position = Position(view.position.iteration, view.version(name, op))
    return Assignment(position, f"set {text}", slot, frame.place.lane, where, values, step)


def make_pin(view: View, text: str) -> Pin:
    target, value = parse_assignment(text, "pin f_gate[:, 3] = 1")
    name, frame, indices = _resolve(view, target)
    lane, (iteration, cursor) = frame.place.lane, view.position
    shape, dtype = _full_shape(frame, name)
    lacking = view.run.training.batch - view.run.batch if shape and TENSORS[name].kind in ("frame", "once") else 0
    try:
        where, values = _patch(view, name, shape, dtype, indices, value)
    except LstmdbgError:
        if not lacking:
            raise
        short = _patch(view, name, (view.run.batch, *shape[1:]), dtype, indices, value)  # the last batch's own shape
        where, values = (np.concatenate([part, np.zeros((lacking, *shape[1:]), part.dtype)]) for part in short)
    op = view.version(name, slot_of(view.schedule, name, lane, frame.place.step)[2])
    # "From here on" takes in the cursor's own frame.
    in_this_frame = op <= cursor and view.schedule.segment_at(op) is view.schedule.segment_at(cursor)
    first = op if in_this_frame or op == START else cursor + 1
    return Pin(
        Position(iteration, min(first, cursor)), f"pin {text}", name, lane, where, values, Position(iteration, first)
    )


def _resolve(view: View, target: ast.expr) -> tuple[str, View, list[Any]]:
    """The tensor's name, the view whose frame holds it, and the indices after it."""
    match target:
        case ast.Subscript(whole, index):
            name, frame, indices = _resolve(view, whole)
            return name, frame, [*indices, Expression(index)(view)]
        case ast.Call(ast.Name("at")):
            frame = view.at(**travel_keywords(target, "at")(view))
            if frame.position != view.position:
                raise LstmdbgError("to edit another iteration, go there first")
            return _resolve(frame, target.args[0])
        case ast.Name(name) if name in TENSORS:
            if reason := why_absent(view.engine, name, view.place.lane):
                raise LstmdbgError(reason)
            if not TENSORS[name].editable:
                raise LstmdbgError(f"{name} cannot be edited: it only shows what other tensors hold")
            return name, view, []
        case ast.Name(name) if name in POSITION_NAMES:
            raise LstmdbgError(f"{name} is part of the position; use goto {name}=...")
        case ast.Name(name) if name in SETTING_NAMES:
            raise LstmdbgError(f"{name} is a setting; it holds from here on with set {name} = ...")
        case ast.Name(name):
            raise LstmdbgError(f"there is no tensor {name!r}{did_you_mean(name, [*TENSORS, *SETTING_NAMES])}")
    raise LstmdbgError(f"{ast.unparse(target)} cannot be assigned to; name a tensor or a part of one")


def _full_shape(view: View, name: str) -> tuple[tuple[int, ...], Any]:
    """The shape and type with a full batch, whether or not the tensor is computed yet."""
    run, kind = view.run, TENSORS[name].kind
    if name in ("y_pred", "dy_pred", "loss"):
        steps = (run.dataset.steps,) if run.head.all_steps else ()
        return (() if name == "loss" else (run.training.batch, *steps, run.network.outputs)), run.engine.dtype
    example = access.read(run, name, view.place.lane, 0, START)
    return ((run.training.batch, *example.shape[1:]) if kind in ("frame", "once") else example.shape), example.dtype


def _patch(
    view: View, name: str, shape: tuple[int, ...], dtype: Any, indices: list[Any], value: ast.expr
) -> tuple[Array, Array]:
    new = as_array(Expression(value)(view))
    where, values = np.zeros(shape, bool), np.zeros(shape, dtype)
    try:
        chosen = np.arange(where.size).reshape(shape)
        for index in indices:
            check_index(chosen, index)
            chosen = np.asarray(chosen[index])
        with np.errstate(all="ignore"):
            values.flat[chosen] = np.broadcast_to(new, chosen.shape)
    except (IndexError, TypeError, OverflowError) as error:
        raise LstmdbgError(f"{name} has shape {shape}: {error}") from None
    except ValueError:
        raise LstmdbgError(f"a value of shape {new.shape} does not fit that part of {name}, {chosen.shape}") from None
    if not chosen.size:
        raise LstmdbgError(f"that index picks no element of {name}, whose shape is {shape}")
    where.flat[chosen] = True
    return where, values


def _adjustment(view: View, text: str, name: str, node: ast.expr) -> Adjustment:
    if name not in SETTING_NAMES:
        raise LstmdbgError(f"{name} cannot change during a run; open again with {name}=...")
    is_word = isinstance(node, ast.Name) and node.id not in view.variables and node.id not in SETTING_NAMES
    value = node.id if isinstance(node, ast.Name) and is_word else Expression(node)(view)
    if name in ("clip", "clip_value") and str(value).lower() in ("none", "off"):
        value = None
    else:
        value = SETTINGS[name].convert(value)
    iteration = view.position.iteration
    # Once the update has run, the next iteration is the first that a setting can change.
    edit = Adjustment(Position(iteration, view.position.op if view.place.op == "update" else START), text, name, value)
    edited_here = any(each.position == view.position for each in view.timeline.edits_in(iteration))
    if value is None and view.place.op == "clip" and edited_here:
        raise LstmdbgError("an edit stands on this clip op; undo it or go back one op first")
    if view.timeline.with_edits((edit,)).length <= iteration and name in ("epochs", "iterations"):
        raise LstmdbgError(f"with {name}={value} the run would end before the cursor, at iteration {iteration}")
    return edit
