"""The cursor: where it is, why it stopped there, and the equations around it."""

from rich.console import Group
from rich.text import Text

from lstmdbg.debugger.births import Birth
from lstmdbg.debugger.breakpoints import Stop
from lstmdbg.debugger.records import STANDARD
from lstmdbg.debugger.timeline import BEGINNING, Position, Timeline
from lstmdbg.debugger.view import View
from lstmdbg.model.ops import Op, describe_ops
from lstmdbg.model.schedule import START
from lstmdbg.model.tensors import TENSORS
from lstmdbg.views.text import BAD, FAINT, NAME, WARN, grid, in_brief, line, number, plain
from lstmdbg.wording import counted


def position_text(timeline: Timeline, position: Position) -> str:
    if position == BEGINNING:
        return "start"
    if position.op == START:
        return f"start of iteration {position.iteration}"
    schedule = timeline.schedule(position.iteration)
    place, per_frame = schedule.place(position.op), schedule.segment_at(position.op).per_frame
    parts = [f"iteration {position.iteration}", place.phase]
    if len(schedule.lanes) > 1 and (per_frame or place.op == "dW"):
        parts.append(f"layer {place.layer}" + f" {place.direction}" * schedule.is_two_way)
    return ", ".join([*parts, *[f"t={place.t}"] * per_frame, f"op {place.op}"])


def ops_of(view: View) -> dict[str, Op]:
    return describe_ops(view.engine.network, view.place.lane, view.timeline.training(view.position.iteration))


def equation(op: str, formula: str) -> Text:
    return line((op, NAME), " = " if op in TENSORS else ": ", formula)


def cursor_line(view: View) -> Text:
    """The position, then the op that has just run and its result."""
    where, op = position_text(view.timeline, view.position), view.place.op
    if op == "start":
        return line((where, "bold"), ("  nothing has run yet", FAINT))
    shown = {"clip": "grad_norm", "update": "loss"}.get(op, op)
    label = "" if shown == op else f"{shown} "
    result = f"  → {label}{in_brief(view.tensor(shown))}" if view.has(shown) else ""
    return line((where, "bold"), "\n  ", equation(op, ops_of(view)[op].formula), (result, FAINT))


def stop_lines(stop: Stop) -> list[Text]:
    """Why a move ended, unless it just got where it was going."""
    lines = []
    for breakpoint in stop.breakpoints:
        if breakpoint.condition.text != "nan":
            kind = "Temporary breakpoint" if breakpoint.temporary else "Breakpoint"
            lines.append(line((f"{kind} {breakpoint.number}", WARN), f": {breakpoint.condition.text}"))
    if stop.birth:
        lines += birth_lines(stop.birth)
    if stop.error:
        lines.append(line(("The condition failed: ", BAD), stop.error))
    lines += [plain(f"  {text} = {in_brief(value)}") for text, value in stop.operands.items()]
    headline = {"end": "End of the run.", "interrupted": "Interrupted.", "until": "The condition holds."}.get(
        stop.reason
    )
    return [plain(headline, WARN), *lines] if headline else lines


def loss_trend(view: View) -> list[Text]:
    """One batch's loss is noisy; the means of the first and the last epoch say whether the model has learned."""
    count = view.position.iteration + 1
    span = min(view.engine.batches(view.timeline.base), count // 2)
    losses, known = view.player.records.column(STANDARD, 0, view.timeline, count)
    if not (view.engine.trains and span and known[:span].all() and known[-span:].all()):
        return []
    first, last = (number(sum(part.tolist()) / span) for part in (losses[:span], losses[-span:]))
    return [plain(f"  Mean loss: {first} over the first {counted(span, 'iteration')}, {last} over the last.")]


def birth_lines(birth: Birth) -> list[Text]:
    element = f"{birth.tensor}{list(birth.element) if birth.element else ''}"
    more = f" (and {birth.count - 1:,} more)" if birth.count > 1 else ""
    what = "NaN" if birth.value != birth.value else "Infinity"
    lines = [line((f"{what} born", BAD), f": {element} = {number(birth.value)}{more}")]
    if birth.origin:
        return [*lines, plain(f"  from {birth.origin}")]
    operands = ", ".join(f"{text} = {in_brief(value)}" for text, value in birth.operands.items())
    return [*lines, plain(f"  by {birth.formula}" + (f", with {operands}" if operands else ""))]


def listing(view: View) -> Group:
    """The equations of the cursor's phase."""
    schedule, place, ops = view.schedule, view.place, ops_of(view)
    rows = []
    for segment in schedule.segments:
        if segment.phase == place.phase and (segment.lane == place.lane or segment.ops[0] in ("y_pred", "dy_pred")):
            for op in segment.ops:
                here, done = op == place.op, segment.index_of(op, place.step) <= view.position.op
                value = in_brief(view.tensor(op), mean=False) if done and op in TENSORS and view.has(op) else ""
                text = equation(op, ops[op].formula)
                text.stylize("reverse" if here else "" if done else FAINT)
                rows.append([plain("->" if here else "", WARN), text, plain(value, FAINT)])
    return Group(plain(position_text(view.timeline, view.position), "bold"), grid(rows), plain(ops[place.op].words))
