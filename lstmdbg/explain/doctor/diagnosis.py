"""From the rules' findings to a diagnosis: remedies are tried, and symptoms folded under their cause."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from lstmdbg.debugger.control import Control
from lstmdbg.errors import LstmdbgError
from lstmdbg.explain.doctor.exam import Exam
from lstmdbg.explain.doctor.finding import SEVERITIES, Change, Finding
from lstmdbg.explain.doctor.rules import findings_of
from lstmdbg.explain.doctor.run import affordable
from lstmdbg.explain.doctor.score import Score
from lstmdbg.explain.doctor.setup import Setup

MOST_TRIALS = 8
_HELPS, _MATTERS, _DIVERGED = 0.75, 0.03, 10


@dataclass(frozen=True)
class Outcome:
    score: Score
    halted: int | None  # the iteration of the first NaN or infinity
    gauge: float | None


@dataclass(frozen=True)
class Trial:
    change: Change
    gauge: str | None
    before: Outcome
    after: Outcome
    helps: bool  # the run is clearly better
    cures: bool  # the finding is gone
    remaining: tuple[str, ...]  # rules that hold with the change


@dataclass(frozen=True)
class Cause:
    finding: Finding
    trial: Trial | None = None
    symptoms: list[Finding] = field(default_factory=list)

    def explains(self, other: Finding) -> bool:
        """What outlasts a remedy that did no good has another cause."""
        if self.finding.severity == "note" or other.rule not in self.finding.explains:
            return False
        return not self.trial or self.trial.helps or not self.trial.cures or other.rule not in self.trial.remaining


@dataclass(frozen=True)
class Diagnosis:
    causes: list[Cause]
    outcome: Outcome
    iterations: int
    length: int  # of the configured run
    scanned: int
    samples: int
    edits: int
    trials: int


def diagnose(setup: Setup, control: Control, cursor: int = 0, bound: int | None = None) -> Diagnosis:
    """Unless `bound` gives the iterations to run, they take in the cursor's, and go on past the last edit."""
    if bound is None:
        edited = max((edit.position.iteration for edit in setup.edits), default=0)
        bound = max(edited + affordable(setup.problem.engine(), setup.problem.training.batch), cursor + 1)
    with np.errstate(all="ignore"):
        exam = Exam(setup, bound, control, "examining")
        trials, causes = _Trials(exam), list[Cause]()
        for finding in findings_of(exam):
            if cause := next((cause for cause in causes if cause.explains(finding)), None):
                cause.symptoms.extend([finding] if finding.unproven != "dropped" else [])
                continue
            trial = trials.best(finding)
            if finding.unproven == "stands" or (trial and trial.helps):
                causes.append(Cause(finding, trial))
            elif finding.unproven == "note":
                causes.append(Cause(replace(finding, severity="note"), trial))
        causes.sort(key=lambda cause: SEVERITIES.index(cause.finding.severity))
        run, survey = exam.run, exam.survey
        sizes = run.count, run.timeline.length, survey.scanned, exam.dataset.samples, len(setup.edits), trials.count
        return Diagnosis(causes, _outcome(exam), *sizes)


class _Trials:
    def __init__(self, exam: Exam) -> None:
        self._exam, self.count = exam, 0

    def best(self, finding: Finding) -> Trial | None:
        tried = []
        for trial in self._each(finding):
            if trial.helps:
                return trial
            tried.append(trial)
        return max(tried, key=lambda trial: trial.cures, default=None)

    def _each(self, finding: Finding) -> Iterator[Trial]:
        exam = self._exam
        for change in finding.changes:
            if self.count == MOST_TRIALS:
                return
            try:
                setup = exam.setup.changed(change)
            except LstmdbgError:  # the weights rule it out
                continue
            self.count += 1
            other = Exam(setup, exam.bound, exam.control, f"trying {change}")
            found = [each for each in findings_of(other) if each.severity != "note"]
            cures = not other.run.halt and all(each.rule != finding.rule for each in found)
            remaining = tuple(each.rule for each in found if each.unproven == "stands")
            outcomes = _outcome(exam, finding), _outcome(other, finding)
            yield Trial(change, finding.gauge and finding.gauge[0], *outcomes, _helps(exam, other), cures, remaining)


def _outcome(exam: Exam, finding: Finding | None = None) -> Outcome:
    gauge = float(finding.gauge[1](exam)) if finding and finding.gauge else None
    return Outcome(exam.score, exam.run.halt and exam.run.halt.iteration, gauge)


def _helps(exam: Exam, other: Exam) -> bool:
    before, after = exam.score, other.score
    if exam.run.halt or other.run.halt:
        return not other.run.halt and not after.relative > _DIVERGED
    matters = before.relative - after.relative > _MATTERS or (before.fails and not after.fails)
    return after.relative < _HELPS * before.relative and after.relative < _DIVERGED and matters
