"""`lstmdbg doctor`."""

import sys
from typing import Any

import click

from lstmdbg.cli.common import FINDING, print_json, with_settings
from lstmdbg.cli.interactive import main


@main.command()
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@click.option("--bound", type=click.IntRange(min=1), metavar="N", help="Iterations to run. Default: by their cost.")
@with_settings
def doctor(as_json: bool, bound: int | None, **settings: Any) -> None:
    """Find what is wrong with a set-up, and try the remedies. An error or a warning exits with 1."""
    from lstmdbg.commands.shell import Shell
    from lstmdbg.views.consoles import console, progress_bar, show_notices
    from lstmdbg.views.summaries import notes
    from lstmdbg.views.text import show

    shell = Shell(settings)
    show_notices([notes(shell.session.problem)])
    with progress_bar(shell.control):
        result = shell.execute(f"doctor {bound or ''}")
    if as_json:
        print_json(result.data)
    else:
        show(console(), result.view)
    sys.exit(FINDING if result.rules else 0)
