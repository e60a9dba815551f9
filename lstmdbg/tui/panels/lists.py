"""Breakpoints, displays and branches, managed in place; and the doctor's findings."""

from typing import Any, ClassVar, NamedTuple

from textual.binding import Binding, BindingType

from lstmdbg.tui.look import ACCENT, KEY
from lstmdbg.tui.panels.panel import ListPanel, offer, paragraph
from lstmdbg.views.charts.rows import Row, Span
from lstmdbg.views.text import BAD, FAINT, GOOD, WARN, in_brief, one_line
from lstmdbg.wording import counted


class Entry(NamedTuple):
    row: Row
    toggle: str = ""  # the commands that Enter and Delete run
    delete: str = ""


class Breaks(ListPanel):
    hints = "↑↓ · Enter on/off, switch · x delete · b add break · p add display"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "choose"),
        Binding("x,delete", "delete"),
        Binding("b", "app.propose('break ')"),
        Binding("p", "app.propose('display ')"),
    ]
    _entries: tuple[Entry, ...] = ()

    def count(self) -> int:
        return len(self._entries)

    def draw(self, width: int, height: int) -> list[Row]:
        self._entries = self._listed()
        add = [Span("+break", KEY, ("propose", "break ")), Span(" "), Span("+display", KEY, ("propose", "display "))]
        rows = [self.title("Breakpoints and displays", width, right=add)]
        for number in self.window(max(1, height - 1)):
            entry = self._entries[number]
            cross = Span("× " if entry.delete else "  ", FAINT, ("run", entry.delete) if entry.delete else ())
            rows.append(self.item(number, [cross, *entry.row], width, self.has_focus and number == self.index))
        return rows

    def _listed(self) -> tuple[Entry, ...]:
        session, entries = self.scene.session, []
        for each in session.breakpoints:
            toggle = f"{'disable' if each.enabled else 'enable'} {each.number}"
            notes = [counted(each.hits, "hit"), *["once"] * each.temporary, *each.commands]
            notes += [f"ignores {each.ignore} more"] * bool(each.ignore) + ["off"] * (not each.enabled)
            row = [
                Span("● " if each.enabled else "○ ", BAD if each.enabled else FAINT, ("run", toggle)),
                Span(f"break {each.number} ", FAINT),
                Span(one_line(each.condition.text), "bold" if each.enabled else FAINT),
                Span(one_line(f"  {', '.join(notes)}"), FAINT),
            ]
            entries.append(Entry(row, toggle, f"delete {each.number}"))
        for number, (text, value) in enumerate(self.scene.displays.items(), 1):
            row = [Span(f"  display {number} ", FAINT), Span(one_line(text), ACCENT), Span(one_line(f" = {value}"))]
            entries.append(Entry(row, delete=f"undisplay {number}"))
        for number, pin in enumerate(session.timeline.pins_at(session.position), 1):
            entries.append(Entry([Span("◆ ", KEY), Span(one_line(pin.text))], delete=f"unpin {number}"))
        for branch in session.branches if len(session.branches) > 1 else ():
            switch, edits = f"switch {branch.number}", "; ".join(edit.text for edit in branch.timeline.edits)
            mark = Span("* " if branch is session.branch else "  ", KEY)
            label = Span(f"branch {branch.number} ", "magenta", ("run", switch))
            entries.append(Entry([mark, label, Span(one_line(edits or "no edits"), FAINT)], switch))
        return tuple(entries)

    def action_choose(self) -> None:
        if self._entries and (line := self._entries[self.index].toggle):
            self.act(("run", line))

    def action_delete(self) -> None:
        if self._entries and (line := self._entries[self.index].delete):
            self.act(("run", line))


class Doctor(ListPanel):
    hints = "↑↓ pick a finding · Enter go to its place · r run doctor"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("r", "app.run('doctor')")]

    def count(self) -> int:
        return len(self.scene.findings or ())

    def draw(self, width: int, height: int) -> list[Row]:
        findings = self.scene.findings
        rows = [self.title("Doctor", width, counted(len(findings), "finding") if findings else "")]
        if findings is None:
            text = "The doctor checks the data and the set-up, trains for a while on the side, and says what is wrong."
            return [
                *rows,
                [],
                *paragraph(text, width - 1, FAINT, " "),
                [],
                offer("doctor", "run it", ("run", "doctor")),
            ]
        if not findings:
            return [*rows, [], [Span(" The doctor found nothing wrong.", GOOD)]]
        for number in self.window(max(1, (height - 1) // 2)):
            finding = findings[number]
            style = {"error": BAD, "warning": WARN}.get(finding["severity"], FAINT)
            row = [Span(f"{finding['severity']:8}", style), Span(f"{finding['rule']} ", ACCENT)]
            rows.append(self.item(number, [*row, Span(one_line(finding["summary"]))], width, number == self.index))
        return [*rows, *self._details(findings[self.index], width)]

    def _details(self, finding: dict[str, Any], width: int) -> list[Row]:
        rows: list[Row] = [[]]
        if command := finding.get("command"):
            rows.append(offer("Enter", one_line(command), ("choose",)))
        for label in ("summary", "evidence", "remedy"):
            if value := finding.get(label):
                text = value if isinstance(value, str) else in_brief(value).strip("{}")
                rows += paragraph(text if label == "summary" else f"{label.title()}: {text}", width - 1, "", " ")
        if trial := finding.get("trial"):
            verdict = "helps" if trial["helps"] else "removes it" if trial["cures"] else "is not enough"
            rows += paragraph(f"Tried {trial['change']}: it {verdict}.", width - 1, GOOD * bool(trial["helps"]), " ")
        for symptom in finding.get("symptoms", ()):
            rows += paragraph(f"Symptom: {symptom['summary']}", width - 1, FAINT, " ")
        return rows

    def action_choose(self) -> None:
        if self.scene.findings is None:
            self.act(("run", "doctor"))
        elif self.scene.findings and (command := self.scene.findings[self.index].get("command")):
            self.act(("run", command))
