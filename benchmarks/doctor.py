"""How often `doctor` puts a planted fault first, and whether it leaves healthy set-ups alone."""

import csv
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from benchmarks.doctor_cases import FAULTY, HEALTHY, TASKS, Draw, Given
from benchmarks.quiet import quiet_debugger
from lstmdbg.formats.load import load
from lstmdbg.model.training import State
from lstmdbg.settings import check_settings

Case = tuple[str, str | None, Given]  # its name, the planted rule, the settings

_CLEAR_WIN = 0.95


def cases(seeds: range, folder: Path, series: Path | None) -> Iterator[Case]:
    for rule, families in [*FAULTY.items(), (None, HEALTHY)]:
        for name, family in families.items():
            for seed in seeds:
                yield f"{name} {seed}", rule, family(Draw(name, seed, folder))
    for task in TASKS:
        yield f"task {task.get('task', 'sine')}", None, {**task, "seed": seeds[0]}
    for path in sorted(series.glob("*.csv")) if series else ():
        draw = Draw(path.stem, seeds[0], folder)
        given = {**draw.usual, "data": str(path), "window": draw.between(12, 24), "iterations": 600, "shuffle": True}
        with path.open(newline="") as file:
            header = next(csv.reader(file))
        given |= {"columns": "pm2.5,DEWP,TEMP,PRES,Iws", "target": "TEMP"} if "pm2.5" in header else {}
        given |= {"missing": "interpolate"}
        yield f"{path.stem}, raw", "unscaled-input", {**given, "lr": 0.001}
        if beats_last_value(scaled := {**given, "scale": "standard"}):
            yield f"{path.stem}, scaled", None, scaled
        else:
            click.echo(f"left out: {path.stem}, scaled, does not clearly beat repeating the last value")


def beats_last_value(given: Given) -> bool:
    """Judged apart from `doctor`: a plain run, and then every sample."""
    problem = load(check_settings(given))
    engine, dataset = problem.engine(), problem.dataset
    state = engine.initial
    for number in range(engine.length(problem.training)):
        state = engine.begin(number, state, problem.training).finish()
    state, training, squares = State(state.parameters), replace(problem.training, shuffle=False, batch=512), 0.0
    for number in range(engine.batches(training)):
        batch = engine.begin(number, state, training)
        batch.advance(batch.schedule.index_of("y_pred"))
        squares += np.square(batch.head.y_pred - batch.y_true).sum()
    repeated = dataset.x[:, -1, [dataset.features.index(name) for name in dataset.target_names]]
    return bool(squares < _CLEAR_WIN * np.square(repeated - dataset.y).sum())


@click.command()
@click.option("--seed", default=1000, help="The first seed. Those under 100 served to set the thresholds.")
@click.option("--repeats", default=10, help="Set-ups of each family.")
@click.option("--series", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Folder of CSV series.")
@click.option("--only", default="", help="Run the set-ups whose name or rule has this text.")
def main(seed: int, repeats: int, series: Path | None, only: str) -> None:
    """Prints each set-up that `doctor` gets wrong, then the totals."""
    right: dict[str | None, list[bool]] = {}
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        for name, rule, given in cases(range(seed, seed + repeats), Path(folder), series):
            if only in f"{name} {rule or 'healthy'}":
                rules = quiet_debugger(**given).run("doctor").rules
                right.setdefault(rule, []).append(rules[:1] == ([rule] if rule else []))
                if not right[rule][-1]:
                    click.echo(f"wrong: {name} is {rule or 'healthy'}; doctor says {', '.join(rules) or 'healthy'}")
    healthy = right.pop(None, [])
    for rule, results in right.items():
        click.echo(f"{rule:<25} {sum(results)} of {len(results)}")
    faulty = [each for results in right.values() for each in results]
    click.echo(f"True cause first: {sum(faulty)} of {len(faulty)} faulty set-ups")
    click.echo(f"A warning or an error: {healthy.count(False)} of {len(healthy)} healthy set-ups")
    click.echo(f"{time.process_time() - start:.0f} s of CPU")


if __name__ == "__main__":
    main()
