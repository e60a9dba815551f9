"""The picked tensor: as a heat map, a table, a histogram, or the colour of a text."""

from collections.abc import Hashable
from typing import ClassVar

import numpy as np
from rich.cells import cell_len, set_cell_size
from textual import events
from textual.binding import Binding, BindingType

from lstmdbg.debugger.targets import spelled
from lstmdbg.debugger.timeline import BEGINNING, Position, slot_of
from lstmdbg.model.tensors import TENSORS, names_in, why_absent
from lstmdbg.tui.look import ACCENT, KEY
from lstmdbg.tui.panels.panel import Panel, offer, paragraph, scrolled
from lstmdbg.tui.panels.welcome import welcome
from lstmdbg.tui.sheet import Block, Sheet
from lstmdbg.views.charts.bars import histogram
from lstmdbg.views.charts.heat import cell_rows, marks_legend, ruler
from lstmdbg.views.charts.rows import Row, Span, merged, one_line, short, spread
from lstmdbg.views.charts.scales import ABSENT, ALARM, EDITED, kind_of, scale_for
from lstmdbg.views.text import FAINT


class Picker(Panel, can_focus=True):
    """A panel in which keys pick the sample, layer and direction."""

    hints = "s sample · l layer · d direction"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "sample(1)"),
        Binding("S", "sample(-1)"),
        Binding("l", "lane(1, 0)"),
        Binding("L", "lane(-1, 0)"),
        Binding("d", "lane(0, 1)"),
    ]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not self.scene.busy

    def action_sample(self, by: int) -> None:
        self.scene.sample = (self.scene.sample + by) % self.scene.batch
        self.act(("redraw",))

    def action_lane(self, layers: int, directions: int) -> None:
        lanes, place = self.scene.view.schedule.lanes, self.scene.picked.place
        layer = (place.layer + layers) % (lanes[-1][0] + 1)
        within = [lane for lane, (depth, _) in enumerate(lanes) if depth == layer]
        self.scene.lane = within[((place.direction == "reverse") + directions) % len(within)]
        self.act(("redraw",))


class TensorView(Picker):
    hints = "↑↓←→ · e edit · w why · Enter go · [ ] tensor · s/l/d sample/layer/dir"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(key, f"shift{by}") for key, by in {"up": (-1, 0), "down": (1, 0), "left": (0, -1)}.items()),
        *(Binding(key, f"shift{by}") for key, by in {"right": (0, 1), "pageup": (-10, 0), "pagedown": (10, 0)}.items()),
        *(Binding(key, f"shift{by}") for key, by in {"shift+left": (0, -20), "shift+right": (0, 20)}.items()),
        *(Binding(key, f"shift{by}") for key, by in {"home": (0, -(10**9)), "end": (0, 10**9)}.items()),
        Binding("left_square_bracket", "tensor(-1)"),
        Binding("right_square_bracket", "tensor(1)"),
        Binding("e", "edit"),
        Binding("w", "why"),
        Binding("enter", "go"),
    ]

    def sheet(self, sample: int | None = None) -> Sheet | None:
        """None while nothing of the tensor is computed."""
        sheet = Sheet(self.scene.picked, self.scene.name, self.scene.sample if sample is None else sample)
        if not sheet.computed:
            return None
        sheet.measure()
        return sheet

    def cursor(self, sheet: Sheet) -> tuple[int, int]:
        column, computed = self.scene.column, sheet.computed
        if column is None:
            column = max(computed[0], min(sheet.view.place.t, computed[-1])) if sheet.per_frame else 0
        return min(self.scene.row, sheet.shape[0] - 1), min(column, sheet.shape[1] - 1)

    def subject(self) -> Hashable:
        scene = self.scene
        version = Sheet(scene.picked, scene.name, scene.sample).version
        return scene.moment, version, scene.row, scene.column, scene.view.place[2:], scene.view.position == BEGINNING

    def draw(self, width: int, height: int) -> list[Row]:
        scene = self.scene
        if sheet := self.sheet():
            return self.draw_sheet(sheet, width, height)
        if scene.view.position == BEGINNING:
            return welcome(scene, width, height)
        absent = why_absent(scene.view.engine, scene.name, scene.picked.place.lane)
        text = (
            absent
            or f"{scene.name} is not computed yet in this iteration; it comes with the op {TENSORS[scene.name].op}."
        )
        rows = [self.heading(width), [], *paragraph(text, width - 1, FAINT, " "), []]
        return (
            rows
            if absent
            else [
                *rows,
                offer("F7", "run one time step", ("move", "next")),
                offer("F6", "finish the phase", ("move", "finish")),
            ]
        )

    def draw_sheet(self, sheet: Sheet, width: int, height: int) -> list[Row]:
        raise NotImplementedError

    def heading(self, width: int, right: Row | None = None) -> Row:
        scene = self.scene
        where = scene.where(scene.picked, TENSORS[scene.name].kind in ("frame", "once"))
        note = " · ".join(filter(None, [TENSORS[scene.name].help * (width > 70), where]))
        return self.title(scene.name, width, note, right)

    def readout(self, sheet: Sheet) -> Row:
        """The exact value under the cursor."""
        row, column = self.cursor(sheet)
        values, computed, edited = sheet.block(range(row, row + 1), range(column, column + 1))
        name = sheet.element(row, column)
        if not computed[0]:
            return [Span(name, ACCENT), Span(" is not computed yet", FAINT)]
        value = str(sheet.view.engine.dtype.type(values.item()))
        if len(name) + len(value) + 3 > self.area.width:
            name, value = f"[{row}, {'t=' * sheet.over_time}{column}]", f"{values.item():.9g}"
        style = "bold" if np.isfinite(values).all() else ALARM
        return [Span(name, ACCENT), Span(" = ", FAINT), Span(value, style), Span(" edited" * edited.item(), KEY)]

    def action_point(self, row: int, column: int, sample: int | None = None) -> None:
        if not self.scene.busy and (sheet := self.sheet()):
            self.scene.sample = self.scene.sample if sample is None else sample
            self.scene.row, self.scene.column = (
                max(0, min(at, size - 1)) for at, size in zip((row, column), sheet.shape, strict=True)
            )
            self.act(("redraw",))

    def action_shift(self, down: int, across: int) -> None:
        if not self.scene.busy and (sheet := self.sheet()):
            row, column = self.cursor(sheet)
            self.action_point(row + down, column + across)

    def action_tensor(self, by: int) -> None:
        names = names_in(self.scene.view.engine, self.scene.picked.place.lane)
        at = names.index(self.scene.name) if self.scene.name in names else 0
        self.act(("look_at", names[(at + by) % len(names)]))

    def action_edit(self) -> None:
        if sheet := self.sheet():
            self.act(("propose", f"set {sheet.element(*self.cursor(sheet))} = "))

    def action_why(self) -> None:
        if sheet := self.sheet():
            self.act(("run", f"why {sheet.element(*self.cursor(sheet))}"))

    def action_go(self) -> None:
        """To the op that produces the cell under the cursor."""
        if sheet := self.sheet():
            view, lane = sheet.view, sheet.view.place.lane
            step = view.schedule.step_of(lane, self.cursor(sheet)[1]) if sheet.per_frame else 0
            op = max(0, slot_of(view.schedule, sheet.name, lane, step)[2])
            self.act(("travel", f"goto {spelled(view.timeline, Position(view.position.iteration, op))}"))

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.action_shift(*((0, 3) if event.shift else (3, 0)))

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.action_shift(*((0, -3) if event.shift else (-3, 0)))

    def tokens(self, sample: int, times: range) -> list[str]:
        """The text at these steps; none if the data is no text."""
        vocabulary = self.scene.view.engine.dataset.vocabulary
        ids = self.scene.view.run.inputs[sample, times.start : times.stop].tolist() if vocabulary else []
        return [one_line(vocabulary[each].replace("\n", "↵")) if each < len(vocabulary) else "?" for each in ids]


class Grid(TensorView):
    """The part of the sheet around the cursor."""

    _corner = (0, 0)
    _geometry = (0, 1, 1)  # the margin, and a cell's width and height

    def window(self, sheet: Sheet, margin: int, cell: int, tall: int, room: int) -> tuple[range, range]:
        (row, column), (rows, columns) = self.cursor(sheet), sheet.shape
        down, across = max(1, room // tall), max(1, (self.area.width - margin) // cell)
        leap = across // 2 if self.scene.column is None else 0  # so that stepping does not scroll at every frame
        top, left = scrolled(self._corner[0], row, down, rows), scrolled(self._corner[1], column, across, columns, leap)
        self._corner, self._geometry = (top, left), (margin, cell, tall)
        return range(top, min(rows, top + down)), range(left, min(columns, left + across))

    def label(self, number: int, sheet: Sheet, margin: int) -> Span:
        return Span(f"{number:>{margin - 1}} ", KEY if number == self.cursor(sheet)[0] else FAINT)

    def on_click(self, event: events.Click) -> None:
        (margin, cell, tall), (top, left) = self._geometry, self._corner
        if event.x >= margin and event.y >= 2:
            self.action_point(top + (event.y - 2) // tall, left + (event.x - margin) // cell)


class Heat(Grid):
    def draw_sheet(self, sheet: Sheet, width: int, height: int) -> list[Row]:
        margin = max(2, len(str(sheet.shape[0] - 1))) + 1
        has_text = bool(sheet.over_time and sheet.view.engine.dataset.vocabulary)
        room = max(1, height - 3 - has_text - (width < 60))
        cell, tall = max(1, min(8, (width - margin) // sheet.shape[1])), max(1, min(3, room // sheet.shape[0]))
        rows, columns = self.window(sheet, margin, cell, tall, room)
        block = sheet.block(rows, columns)
        scale = scale_for(kind_of(sheet.name), block.values[:, block.computed])
        levels = np.where(block.computed, scale.levels(block.values), ABSENT)
        cells = cell_rows(levels, block.edited, scale.kind, self.scene.ink, cell)
        row, column = self.cursor(sheet)
        if self.has_focus:
            text, style = cells[row - rows.start][column - columns.start]
            framed = f"[{text[2:]}]" if cell > 2 else text.strip() * (text[0] in "N∞*") or "◆".ljust(cell)
            cells[row - rows.start][column - columns.start] = framed, f"{style} bold" + " reverse" * (cell < 3)
        axis = ruler(columns, cell).ljust(len(columns) * cell)
        at = (column - columns.start) * cell
        legend = [*marks_legend(levels, block.edited), *scale.legend(self.scene.ink)]
        drawn = [
            self.heading(width, legend * (width >= 60)),
            [
                Span(f"{'t' * sheet.over_time:>{margin - 1}} ", FAINT),
                *(Span(axis[:at], FAINT), Span(axis[at : at + cell], f"{KEY} reverse"), Span(axis[at + cell :], FAINT)),
            ],
        ]
        for number, line in zip(rows, cells, strict=True):
            spans = merged(line)
            drawn += [[self.label(number, sheet, margin), *spans], *[[Span(" " * margin), *spans]] * (tall - 1)]
        if has_text:
            drawn.append(
                [Span(" " * margin + "".join(set_cell_size(t, cell) for t in self.tokens(sheet.sample, columns)))]
            )
        part = [Span(f"{'units' if sheet.per_sample else 'rows'} {rows[0]}–{rows[-1]} of {sheet.shape[0]}", FAINT)]
        drawn += [spread(legend, part, width)] * (width < 60)
        return [*drawn, spread(self.readout(sheet), part * (width >= 60), width)]


class Table(Grid):
    def draw_sheet(self, sheet: Sheet, width: int, height: int) -> list[Row]:
        margin, cell = max(4, len(str(sheet.shape[0] - 1))) + 1, 11
        rows, columns = self.window(sheet, margin, cell, 1, max(1, height - 3))
        block, cursor = sheet.block(rows, columns), self.cursor(sheet)
        names = [Span(f"{'t=' * sheet.over_time}{c} ".rjust(cell), KEY if c == cursor[1] else FAINT) for c in columns]
        drawn = [
            self.heading(width),
            [Span(("unit" if sheet.per_sample else "row").rjust(margin - 1) + " ", FAINT), *names],
        ]
        for y, row in enumerate(rows):
            cells = [self._cell(block, y, x, (row, column) == cursor, cell) for x, column in enumerate(columns)]
            drawn.append([self.label(row, sheet, margin), *merged(cells)])
        return [*drawn, self.readout(sheet)]

    @staticmethod
    def _cell(block: Block, y: int, x: int, lit: bool, width: int) -> tuple[str, str]:
        value, edited = float(block.values[y, x]), block.edited[y, x]
        text = f"{value:.4g}" if len(f"{value:.4g}") < width - 1 else short(value)
        style = ALARM if not np.isfinite(value) else KEY if edited else "blue" if value < 0 else ""
        text, style = (text + (EDITED if edited else " "), style) if block.computed[x] else ("· ", FAINT)
        return text.rjust(width), f"{style} reverse" if lit else style


class Hist(TensorView):
    hints = "[ ] tensor · " + Picker.hints

    def draw_sheet(self, sheet: Sheet, width: int, height: int) -> list[Row]:
        values = sheet.block(range(sheet.shape[0]), sheet.computed).values
        return [
            self.heading(width),
            *histogram(
                "all steps so far" if sheet.over_time else "whole", values, kind_of(sheet.name), width - 1, height - 1
            ),
        ]


class Text(TensorView):
    """Each sample's text, from the picked one on, coloured by one unit."""

    hints = TensorView.hints.replace("↑↓←→", "↑↓ unit")

    def draw_sheet(self, sheet: Sheet, width: int, height: int) -> list[Row]:
        if not sheet.over_time:
            return [self.heading(width), [], *paragraph(f"{sheet.name} does not run over time.", width, FAINT, " ")]
        (unit, column), plain = self.cursor(sheet), self.scene.ink == "none"
        margin, room = len(str(self.scene.batch)) + 1, max(1, (height - 2) // (1 + plain))
        across = max(1, width - margin)
        start = max(0, column // across - room + 1) * across
        times = range(start, min(sheet.shape[1], start + room * across))
        shown = max(1, room // -(-len(times) // across))
        first = sheet.sample // shown * shown
        samples = range(first, min(self.scene.batch, first + shown))
        blocks = [each.block(range(unit, unit + 1), times) for n in samples if (each := self.sheet(n))]
        scale = scale_for(kind_of(sheet.name), np.concatenate([b.values[0, b.computed] for b in blocks] or [[]]))
        drawn: list[Row] = []
        for sample, block in zip(samples, blocks, strict=True):
            levels = np.where(block.computed, scale.levels(block.values), ABSENT)
            [cells] = cell_rows(levels, block.edited, scale.kind, self.scene.ink, 1)
            used = across
            for t, token, (glyph, style) in zip(times, self.tokens(sample, times), cells, strict=True):
                if used + cell_len(token) > across:
                    label = f"{sample:>{margin - 1}} " if t == start else " " * margin
                    drawn += [
                        [Span(label, KEY if sample == sheet.sample else FAINT)],
                        *[[Span(" " * margin)] for _ in range(plain)],
                    ]
                    used = 0
                used += cell_len(token)
                here = (sample, t) == (sheet.sample, column)
                style = f"{style if block.computed[t - start] else FAINT}{' bold underline reverse' * here}"
                drawn[-1 - plain].append(Span(token, style, ("point", unit, t, sample)))
                drawn[-1] += [Span(glyph * cell_len(token))] * plain
        legend = [Span(f"unit {unit} ", f"{KEY}"), *scale.legend(self.scene.ink)]
        return [self.heading(width, legend), *drawn[: height - 2], self.readout(sheet)]
