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

    FILE is an .npz of any of h, c, f_gate, y_pred, loss, dh, dW_f, ... from the first batch or from all samples, each
    shaped (batch, time, units) or like its parameter. The settings give the weights and data that your code used.
    """
    from lstmdbg.commands.comparing import arrays_of, compared
    from lstmdbg.commands.shell import Shell
    from lstmdbg.explain.compare.theirs import has_samples
    from lstmdbg.views.consoles import console, progress_bar, show_notices
    from lstmdbg.views.summaries import notes
    from lstmdbg.views.text import show

    shell, arrays = Shell(settings), arrays_of(file)
    samples, batch = shell.session.problem.dataset.samples, shell.session.problem.training.batch
    if settings["batch"] is None and batch < samples and has_samples(arrays, samples):
        shell.open(settings | {"batch": samples})
    show_notices([notes(shell.session.problem)])
    with progress_bar(shell.control):
        result = compared(shell, arrays)
    if as_json:
        print_json(result.data)
    else:
        show(console(), result.view)
    sys.exit(0 if result.match else FINDING)
