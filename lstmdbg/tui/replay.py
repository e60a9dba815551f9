"""A scenario played one command at a time, with its comments as narration."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.timer import Timer

from lstmdbg.commands.parsing import split_command
from lstmdbg.commands.result import Result
from lstmdbg.commands.scenario_file import Scenario
from lstmdbg.commands.shell import Shell
from lstmdbg.errors import AssertionFailed, LstmdbgError
from lstmdbg.tui.panels.panel import Panel, on_bar, paragraph
from lstmdbg.tui.runner import Job
from lstmdbg.tui.scene import Scene
from lstmdbg.tui.theme import KEY
from lstmdbg.views.charts.rows import Row, Span, fitted
from lstmdbg.views.text import FAINT

SECONDS_PER_COMMAND, SECONDS_PER_WORD = 1.5, 0.3
_WIDEST_TEXT = 110


def open_scenario(shell: Shell, scenario: Scenario) -> int:
    """Runs as many commands as it takes to have something to show, and returns how many."""
    for count, step in enumerate(scenario.steps, 1):
        shell.run_step(scenario, step)
        if shell.is_open:
            return count
    raise LstmdbgError(f"{scenario.path} opens nothing; a scenario starts with open")


class Narration(Panel, can_focus=True):
    live = True
    hints = "Space play/pause · → step · ← back · t take over"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "play"),
        Binding("right,enter", "turn_page(1)"),
        Binding("left", "turn_page(-1)"),
        Binding("t", "app.escape"),
        Binding("pageup", "app.page(1)"),
        Binding("pagedown", "app.page(-1)"),
    ]

    def __init__(self, scene: Scene, scenario: Scenario, opened: int, submit: Callable[[Job], None]) -> None:
        super().__init__("narration", scene)
        self.scenario, self._opened, self._submit = scenario, opened, submit
        self.done = self._furthest = opened  # how many commands have run
        self.playing = False
        self.strayed = False  # the user has run a command, so the scenario must be run again to go on
        self._timer: Timer | None = None

    def _text(self) -> str:
        told = next((step.narration for step in reversed(self.scenario.steps[: self.done]) if step.narration), "")
        return self.scenario.epilogue if self.done > len(self.scenario.steps) else told

    @property
    def _pages(self) -> int:
        return len(self.scenario.steps) + bool(self.scenario.epilogue)

    def _wrapped(self, width: int) -> list[Row]:
        return [
            row for part in self._text().split("\n") for row in paragraph(part, min(width - 1, _WIDEST_TEXT), "", " ")
        ]

    def wanted(self, width: int) -> int:
        return 1 + (max(2, len(self._wrapped(width))) if self.has_focus else 0)

    def draw(self, width: int, height: int) -> list[Row]:
        state = "playing" if self.playing else "the end" if self.done == self._pages else "paused"
        buttons = [
            Span("◀ ", KEY, ("turn_page", -1)),
            Span("pause" if self.playing else "play", KEY, ("play",)),
            Span(" ▶ ", KEY, ("turn_page", 1)),
        ]
        back = [Span("F9", KEY), Span(" back to the scenario ", FAINT)]
        note = f"{self.done} of {self._pages}, {state}"
        title = self.title(f" {self.scenario.path.stem} ", width, note, buttons if self.has_focus else back)
        return [on_bar(fitted(row, width)) for row in (title, *self._wrapped(width), [], [])]

    def run_through(self, line: int) -> None:
        count = sum(step.line <= line for step in self.scenario.steps)
        if count > self.done:
            self._go(count)

    def action_play(self) -> None:
        self._set_playing(not self.playing)

    def pause(self) -> None:
        self._set_playing(False)

    def action_turn_page(self, by: int) -> None:
        self.pause()
        if not self.scene.busy and self._opened <= self.done + by <= self._pages:
            self._go(self.done + by)

    def _set_playing(self, playing: bool) -> None:
        if self._timer:
            self._timer.stop()
        self.playing = playing and self.done < self._pages
        if self.playing and not self.scene.busy:
            is_new = self.scenario.steps[self.done - 1].narration
            seconds = SECONDS_PER_COMMAND + SECONDS_PER_WORD * len(is_new.split())
            self._timer = self.set_timer(seconds, lambda: self._go(self.done + 1))
        self.redraw()

    def _go(self, count: int) -> None:
        steps = self.scenario.steps
        first = 0 if self.strayed or count <= self.done else self.done
        line = steps[count - 1].command if count <= len(steps) else ""
        self._submit(Job(line, partial(self._run, first, count), then=self._arrived))

    def _run(self, first: int, count: int) -> Result:
        """On the command's thread. Going back is running again from the start."""
        shell, result = self.scene.shell, Result()
        self.strayed = True  # until it has got there
        for number, step in list(enumerate(self.scenario.steps, 1))[first:count]:
            entry = split_command(step.command)[0]
            if entry and (entry.name == "quit" or (entry.name in ("save", "export") and number <= self._furthest)):
                result = Result()
                continue
            self.done = number if number == count else self.done
            try:
                result = shell.run_step(self.scenario, step)
            except LstmdbgError as error:
                if number == count or not (isinstance(error, AssertionFailed) or number <= self._furthest):
                    self.done, self._furthest, self.strayed = number, max(self._furthest, number), False
                    raise
            if result.interrupted:
                self.done = number - 1 if number > self._opened else self._opened
                return result
            self._furthest = max(self._furthest, number)
        self.done, self.strayed = count, False
        return result if count <= len(self.scenario.steps) else Result()

    def _arrived(self, result: Result) -> None:
        self._set_playing(self.playing and result.data.get("reason") not in ("failed", "interrupted"))

    def on_blur(self) -> None:
        if self.app.app_focus:
            self.pause()
