"""`lstmdbg compare`."""

import sys
from typing import Any

import click

from lstmdbg.cli.common import FINDING, print_json, with_settings
from lstmdbg.cli.interactive import main


@main.command()
@click.argument("file", type=click.Path())
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@with_settings
def compare(file: str, as_json: bool, **settings: Any) -> None:
    """Check your own tensors against the engine's, and name the slip.

    FILE is an .npz of any of h, c, f_gate, y_pred, loss, dh, dW_f, ... from the first batch, each shaped
    (batch, time, units) or like its parameter. The settings give the same weights and data that your code used.
    """
    from lstmdbg.commands.comparing import compared
    from lstmdbg.commands.shell import Shell
    from lstmdbg.views.consoles import console, progress_bar, show_notices
    from lstmdbg.views.summaries import notes
    from lstmdbg.views.text import show

    shell = Shell(settings)
    show_notices([notes(shell.session.problem)])
    with progress_bar(shell.control):
        result = compared(shell, file)
    if as_json:
        print_json(result.data)
    else:
        show(console(), result.view)
    sys.exit(0 if result.match else FINDING)
