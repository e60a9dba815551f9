"""A diagnosis, for people and as plain data."""

import math
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from lstmdbg.explain.doctor.diagnosis import Cause, Diagnosis
from lstmdbg.explain.doctor.finding import SEVERITIES, Finding
from lstmdbg.explain.doctor.trials import Outcome, Trial
from lstmdbg.views.text import BAD, FAINT, GOOD, NAME, WARN, grid, line, number, plain
from lstmdbg.wording import counted

_STYLES = {"error": BAD, "warning": WARN, "note": FAINT}


def doctor_report(diagnosis: Diagnosis) -> RenderableType:
    parts = [part for cause in diagnosis.causes for part in _cause(cause)]
    return Group(*parts, _verdict(diagnosis), plain(_extent(diagnosis), FAINT))


def _cause(cause: Cause) -> Iterator[RenderableType]:
    finding, trial = cause.finding, cause.trial
    yield line((finding.severity, _STYLES[finding.severity]), " ", (finding.rule, NAME), ": ", finding.summary)
    rows = [("evidence", plain(finding.evidence)), ("go there", plain(finding.command, NAME))]
    rows.append(("remedy", plain(finding.remedy)))
    if trial:
        rows.append(("tried", _trial(trial, finding)))
    rows += [("symptom", line((each.rule, WARN), ": ", each.summary)) for each in cause.symptoms]
    yield Padding(grid([plain(label, FAINT), text] for label, text in rows), (0, 0, 1, 2), expand=False)


def _trial(trial: Trial, finding: Finding) -> Text:
    verdict = ("helps", GOOD) if trial.helps else ("removes it", GOOD) if trial.cures else ("is not enough", WARN)
    if trial.cures and not trial.helps and "no-better-than-baseline" in trial.remaining:
        verdict = "removes it, but a baseline still wins", WARN
    base = f" (on top of {trial.on_top_of})" if trial.on_top_of else ""
    lines = [line((str(trial.change), NAME), base, " ", verdict)]
    if (before := _result(trial.before)) + (after := _result(trial.after)):
        lines += [plain(f"before: {before or 'finite'}"), plain(f"after:  {after or 'finite'}")]
    if trial.gauge:
        lines.append(plain(f"{trial.gauge}: {number(trial.before.gauge, 3)} → {number(trial.after.gauge, 3)}"))
    if others := [rule for rule in trial.remaining if rule != finding.rule or trial.helps]:
        lines.append(plain(f"still there: {', '.join(others)}", WARN))
    return Text("\n").join(lines)


def _result(outcome: Outcome) -> str:
    score = outcome.score
    if outcome.halted is not None:
        return f"NaN or infinity in iteration {outcome.halted:,}"
    if math.isnan(score.loss):
        return ""
    if math.isnan(score.mean):
        return f"{score.name} {number(score.loss)}"
    repeat = "" if math.isnan(score.repeat) else f", the last value {number(score.repeat)}"
    return f"{score.name} {number(score.loss)} (the mean gives {number(score.mean)}{repeat})"


def _verdict(diagnosis: Diagnosis) -> Text:
    severities = [cause.finding.severity for cause in diagnosis.causes]
    tally = ", ".join(counted(severities.count(each), each) for each in SEVERITIES if each in severities)
    if set(severities) <= {"note"}:
        return plain(f"No fault found{'; ' * bool(tally)}{tally}.", GOOD)
    return plain(f"{tally}.", _STYLES[severities[0]])


def _extent(diagnosis: Diagnosis) -> str:
    result, samples = _result(diagnosis.outcome), counted(diagnosis.samples, "sample")
    edits = f", with {counted(diagnosis.edits, 'edit')}" if diagnosis.edits else ""
    trials = f" and {counted(diagnosis.trials, 'trial')}" if diagnosis.trials else ""
    ran = f"{diagnosis.iterations:,} of {counted(diagnosis.length, 'iteration')}"
    return f"Checked {diagnosis.scanned:,} of {samples}; ran {ran}{edits}{trials}." + f"\nResult: {result}." * bool(
        result
    )


def doctor_data(diagnosis: Diagnosis) -> dict[str, Any]:
    """`rules` names the errors and warnings, each cause followed by its symptoms."""
    serious = [cause for cause in diagnosis.causes if cause.finding.severity != "note"]
    named = [each for cause in serious for each in (cause.finding, *cause.symptoms)]
    return {
        "findings": [_cause_data(cause) for cause in diagnosis.causes],
        "rules": list(dict.fromkeys(each.rule for each in named)),
        **{name: getattr(diagnosis, name) for name in ("iterations", "length", "scanned", "samples", "trials")},
        **_outcome_data(diagnosis.outcome),
    }


def _cause_data(cause: Cause) -> dict[str, Any]:
    finding, trial = cause.finding, cause.trial
    data = {name: getattr(finding, name) for name in ("rule", "severity", "summary", "evidence", "command", "remedy")}
    data |= {"numbers": dict(finding.numbers), "trial": None}
    if trial:
        data["trial"] = {
            "change": str(trial.change),
            "settings": dict(trial.change.settings),
            "on_top_of": trial.on_top_of and str(trial.on_top_of),
            "helps": trial.helps,
            "cures": trial.cures,
            "gauge": trial.gauge,
            "before": _outcome_data(trial.before) | {"gauge": trial.before.gauge},
            "after": _outcome_data(trial.after) | {"gauge": trial.after.gauge},
            "remaining": list(trial.remaining),
        }
    return data | {"symptoms": [_cause_data(Cause(each)) for each in cause.symptoms]}


def _outcome_data(outcome: Outcome) -> dict[str, Any]:
    score = outcome.score
    losses = {"loss": score.loss, "mean_loss": score.mean, "repeat_loss": score.repeat}
    return {name: None if math.isnan(loss) else loss for name, loss in losses.items()} | {"halted": outcome.halted}
