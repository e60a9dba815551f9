"""The application."""

from collections.abc import Iterable

from rich.console import RenderableType
from textual.app import App, ComposeResult
from textual.widgets import Input, RichLog, Static

from lstmdbg.commands.journal import Journal
from lstmdbg.commands.shell import Shell
from lstmdbg.errors import LstmdbgError
from lstmdbg.views.position import listing
from lstmdbg.views.text import BAD, plain


class DebuggerApp(App[None]):
    AUTO_FOCUS = "Input"

    def __init__(self, shell: Shell, notices: Iterable[RenderableType] = ()) -> None:
        super().__init__()
        self.shell, self.notices = shell, notices
        Journal(shell)

    def compose(self) -> ComposeResult:
        yield Static(listing(self.shell.view()))
        yield RichLog()
        yield Input()

    def on_mount(self) -> None:
        for notice in self.notices:
            self.query_one(RichLog).write(notice)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.input.clear()
        try:
            self.query_one(RichLog).write(self.shell.execute(event.value).view)
        except LstmdbgError as error:
            self.query_one(RichLog).write(plain(error, BAD))
        self.query_one(Static).update(listing(self.shell.view()))
        if self.shell.quitting:
            self.exit()
