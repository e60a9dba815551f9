"""The application: it places the panels, and turns keys and clicks into commands."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, ClassVar

from rich.console import Group, RenderableType
from rich.markup import escape
from textual import events
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Input

from lstmdbg.commands.journal import Journal
from lstmdbg.commands.result import Result
from lstmdbg.commands.scenario_file import Scenario
from lstmdbg.commands.shell import Shell
from lstmdbg.errors import LstmdbgError
from lstmdbg.tui import keys, layout, look, palette
from lstmdbg.tui.command_line import PROMPT, CommandLine, Menu
from lstmdbg.tui.panels import bars, cell, lists, plots, tensor_views
from lstmdbg.tui.panels.panel import Panel
from lstmdbg.tui.panels.tensor_list import TensorList
from lstmdbg.tui.panels.timeline import Timeline
from lstmdbg.tui.panels.transcript import Transcript
from lstmdbg.tui.replay import Narration, open_scenario
from lstmdbg.tui.runner import Job, Runner
from lstmdbg.tui.scene import Scene
from lstmdbg.tui.screenshot import save_screenshot
from lstmdbg.views.summaries import notes
from lstmdbg.views.text import BAD, FAINT, line, plain

_PANELS: dict[str, type[Panel]] = {  # in the order that Tab goes through them
    "heat": tensor_views.Heat,
    "hist": tensor_views.Hist,
    "table": tensor_views.Table,
    "text": tensor_views.Text,
    "gates": plots.Gates,
    "doctor": lists.Doctor,
    "tensors": TensorList,
    "predict": plots.Predict,
    "flow": plots.Flow,
    "breaks": lists.Breaks,
    "loss": plots.Loss,
    "cell": cell.Cell,
    "caption": cell.Caption,
    "header": bars.Header,
    "timeline": Timeline,
    "footer": bars.Footer,
}
_PROGRESS_SECONDS = 0.2
_MENU_ROWS = 8


class DebuggerApp(App[None]):
    TITLE = "lstmdbg"
    ALLOW_SELECT = False
    AUTO_FOCUS = "#command"
    CSS = """
    #_default { overflow: hidden; }
    Panel, CommandLine { position: absolute; }
    CommandLine, CommandLine:focus { padding: 0 1; background: $background; background-tint: transparent; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [*keys.bindings(), Binding("f9", "scenario", priority=True)]

    def __init__(
        self,
        shell: Shell,
        notices: Iterable[RenderableType] = (),
        scenario: Scenario | None = None,
        line: int | None = None,
    ) -> None:
        opened = open_scenario(shell, scenario) if scenario else 0
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self.ansi_theme_dark, self.ansi_theme_light = look.DARK_ANSI, look.LIGHT_ANSI
        self.register_theme(look.DARK)
        self.register_theme(look.LIGHT)
        self.theme = "ansi-dark" if self.no_color else "dark"
        self.shell, self.scene, self.tab, self._line = shell, Scene(shell), "cell", line
        self.scene.ink = "none" if self.no_color else "dark"
        self.runner = Runner(self, self.scene, self._slow, self._done)
        self.transcript, self._tabs = Transcript("transcript", self.scene), bars.Tabs("tabs", self.scene)
        self._menu = Menu("menu", self.scene)
        self.command_line = CommandLine(self.scene, self._menu)
        self.narration = scenario and Narration(self.scene, scenario, opened, self.runner.submit)
        self.panels = {name: kind(name, self.scene) for name, kind in _PANELS.items()}
        self.panels |= {
            each.id or "": each for each in (self.transcript, self._tabs, self.narration, self._menu) if each
        }
        self._places: dict[str, Region] = {"": Region()}
        self._ticks = 0  # of the progress timer, during this command
        self._return_to: Widget | None = None  # the panel whose key put a command on the line
        self.transcript.write(Group(notes(shell.session.problem), *notices), in_full=False)
        shell.quitting = False
        Journal(shell)

    def compose(self) -> ComposeResult:
        self.scene.prepare()
        self.scene.catch_up()
        self.action_redraw()
        yield self.command_line
        yield from self.panels.values()

    def on_mount(self) -> None:
        self._progress = self.set_interval(_PROGRESS_SECONDS, self._tick, pause=True)
        if self.narration and self._line is not None:
            self.call_after_refresh(self.narration.run_through, self._line)
        elif self.narration:
            self.call_after_refresh(self.action_scenario)

    def on_resize(self, event: events.Resize) -> None:
        self.call_later(self.action_redraw)

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        hints = event.widget.hints if isinstance(event.widget, Panel) else ""
        self.command_line.placeholder = f"{hints} · Esc" if hints else PROMPT
        self.call_later(self.action_redraw)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if event.input is self.command_line:
            self.action_run(self.command_line.take())
            if self._return_to:
                self._return_to.focus()
            self._return_to = None

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        for title, text, (name, *arguments), listed in palette.entries(self.scene, self._tabs.names):
            yield SystemCommand(title, escape(text), partial(getattr(self, f"action_{name}"), *arguments), listed)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """The palette has the keys to itself."""
        return action == "quit" or len(self.screen_stack) == 1

    # Drawing

    def action_redraw(self) -> None:
        places = self._arranged()
        if places != self._places:
            for name, widget in (*self.panels.items(), ("command", self.command_line)):
                if places.get(name) != self._places.get(name) or "" in self._places:
                    _place(widget, places.get(name, Region()))
            self._places = places
        for name in places.keys() & self.panels.keys():
            self.panels[name].redraw()

    def _arranged(self) -> dict[str, Region]:
        (width, height), engine = self.size, self.scene.view.engine
        hidden = ["text"] * (not engine.dataset.vocabulary) + ["cell", "tensors"] * layout.is_wide(width, height)
        self._tabs.names = tuple(name for name in layout.TABS if name not in hidden)
        self._tabs.current = self.tab if self.tab in self._tabs.names else "heat"
        narration = min(self.narration.wanted(width), height // 2) if self.narration else 0
        tab = "cell" if self.tab == "text" and "text" in hidden else self.tab
        arrange = partial(layout.arrange, width, height, narration=narration, trains=engine.has_backward)
        places = arrange(tab, 0)
        if self._ticks > 1 and "loss" not in places and engine.has_backward and self.shell.control.loss is not None:
            tab = "loss"  # the other views stand still while a command runs
        if "transcript" in places:
            places = arrange(tab, self.transcript.wanted(places["transcript"].width))
        if rows := min(len(self._menu.choices), _MENU_ROWS, height - 2):
            places["menu"] = Region(0, height - 2 - rows, min(width, 100), rows)
        return places

    # Running commands

    def action_run(self, text: str, quiet: bool = False) -> None:
        if self.narration:
            self.narration.pause()
        self.runner.submit(Job(text, partial(self._execute, text), quiet))

    def _execute(self, text: str) -> Result:
        if self.narration:
            self.narration.strayed = True
        return self.shell.execute(text)

    def action_move(self, text: str) -> None:
        """During a command, a move's key stops it; but held down, a key waits for its own last move."""
        running = self.runner.current
        if running and (running.line != text or text.endswith("continue")):
            self.runner.stop()
        elif not self.runner.waiting:
            self.action_run(text, quiet=True)

    def action_travel(self, text: str) -> None:
        """Of a drag, only the latest place counts."""
        self.runner.stop()
        self.action_run(text, quiet=True)

    def _slow(self) -> None:
        self.transcript.shrink()
        self._progress.reset()
        self._progress.resume()
        self.action_redraw()

    def _tick(self) -> None:
        self._ticks += self.scene.busy
        self.action_redraw()

    def _done(self, job: Job, result: Result) -> None:
        self._progress.pause()
        self._ticks, reason = 0, result.data.get("reason")
        if self.shell.quitting:
            self.exit()
            return
        try:
            self.scene.catch_up()
        except Exception as error:  # such as a user's activation that raises
            self.transcript.write(line(("error: ", BAD), str(error)))
        if reason == "nan":
            self.scene.show_birth()
        if "findings" in result.data:
            self.scene.findings = result.data["findings"]
        overtaken = reason == "interrupted" and self.runner.waiting
        if job.quiet and (overtaken or (reason in ("moved", "start") and not (self.shell.displays or result.notices))):
            self.transcript.shrink()
        else:
            echo = [line(("› ", FAINT), (job.line, "bold"))] * bool(job.line.strip())
            self.transcript.write(Group(*echo, *result.notices, result.view))
        if job.then:
            job.then(result)
        self.action_redraw()

    def action_escape(self) -> None:
        if self.runner.current:
            self.runner.stop()
        elif not self.command_line.close_menu():
            if self._return_to:
                self.command_line.clear()
            (self._return_to or self.command_line).focus()
            self._return_to = None
            self.transcript.shrink()
            self.action_redraw()

    def action_interrupt(self) -> None:
        if not self.runner.current and not self.command_line.value:
            self._say(plain("To leave, press Ctrl-Q or type quit.", FAINT))
            return
        if not self.runner.current:
            self.command_line.clear()
        self.action_escape()

    def action_propose(self, text: str) -> None:
        """Put the start of a command on the line."""
        self._return_to = self.focused if isinstance(self.focused, Panel) else None
        self.command_line.put(text)
        self.command_line.focus()

    # Looking

    def action_show(self, tab: str, focus: bool = False) -> None:
        focus = focus or (isinstance(self.focused, Panel) and self.focused is not self.narration)
        self.tab = tab
        self.transcript.shrink()
        self.action_redraw()
        if focus:
            shown = self.panels["heat" if tab == "cell" else tab]
            (shown if shown.can_focus else self.command_line).focus()

    def action_turn(self, by: int) -> None:
        names = self._tabs.names
        self.action_show(names[(names.index(self._tabs.current) + by) % len(names)])

    def action_look_at(self, name: str, show: bool = False) -> None:
        self.scene.name = name
        if show and not self._places.keys() & {"heat", "hist", "table", "text"}:
            self.action_show("heat")
        self.action_redraw()

    def action_page(self, by: int) -> None:
        self.transcript.action_page(by)

    def action_help(self) -> None:
        self._say(keys.key_help())

    def action_scenario(self) -> None:
        if self.narration and self.narration.has_focus:
            self.narration.action_play()
        elif self.narration:
            self.narration.focus()
            if not self.narration.strayed and self._line is None:
                self.narration.action_play()

    def action_toggle_dark(self) -> None:
        if not self.no_color:
            self.theme = self.scene.ink = "light" if self.current_theme.dark else "dark"
            self.call_after_refresh(self._restyle)

    def _restyle(self) -> None:
        for panel in self.panels.values():
            panel.styles_by_name.clear()
            panel.repaint(panel.area)
        self.action_redraw()

    def action_save_picture(self) -> None:
        def save() -> None:
            try:
                self._say(plain(f"Saved the screen as {save_screenshot(self)}"))
            except LstmdbgError as error:
                self._say(line(("error: ", BAD), str(error)))

        self.call_after_refresh(save)  # once the palette has gone

    def action_quit_now(self) -> None:
        self.exit()

    def _say(self, renderable: RenderableType) -> None:
        self.transcript.write(renderable)
        self.action_redraw()


def _place(widget: Widget, region: Region) -> None:
    widget.display = bool(region)
    if region:
        widget.styles.offset = region.offset
        widget.styles.width, widget.styles.height = region.size
    if isinstance(widget, Panel):
        widget.repaint(Size(*region.size))
