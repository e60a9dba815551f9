"""What stands in a view's place before anything has run."""

from lstmdbg.tui.look import ACCENT, KEY
from lstmdbg.tui.panels.panel import paragraph
from lstmdbg.tui.scene import Scene
from lstmdbg.views.charts.rows import Action, Row, Span
from lstmdbg.views.text import FAINT


def welcome(scene: Scene, width: int, height: int) -> list[Row]:
    stop = (
        "until loss < 0.05"
        if scene.shell.inputs.settings.get("task", "sine") == "sine"
        and not scene.session.problem.files
        and "data" not in scene.shell.inputs.settings
        else "continue"
    )
    third = "Train, then rewind with ⇧F6" if stop != "continue" else "Run on; it stops at any NaN"
    things: list[tuple[str, str, Action]] = [
        ("F8", "Run the cell, one op a time", ("move", "step")),
        ("F6", "Finish the pass; see the gates", ("move", "finish")),
        (stop, third, ("run", stop)),
    ]
    roomy = height > 16
    indent = " " * (max(0, (width - 40) // 2) if roomy else 0)
    rows: list[Row] = [*[[]] * (height // 4 * roomy), [Span(f"{indent}Three things to try", ACCENT)]]
    for number, (label, text, action) in enumerate(things, 1):
        rows += [[]] * (height > 10)
        rows.append(
            [
                Span(f"{indent}{number} {'Press' if label[0] == 'F' else 'Type'} ", FAINT, action),
                Span(label, KEY, action),
            ]
        )
        rows.append([Span(f"{indent}{text}", "", action)])
    return rows + [[]] * roomy + paragraph("Or click one. F1 lists the keys.", width, FAINT, indent) * (height > 10)
