"""The set-up under examination, and the same with a remedy applied."""

from dataclasses import dataclass, replace

from lstmdbg.debugger.timeline import Adjustment, Lineage
from lstmdbg.explain.doctor.finding import Change
from lstmdbg.formats.load import load
from lstmdbg.model.problem import Problem
from lstmdbg.settings import SETTINGS, Settings, check_settings


@dataclass(frozen=True, eq=False)
class Setup:
    problem: Problem
    settings: Settings
    edits: Lineage = ()

    @property
    def is_fresh(self) -> bool:
        return "weights" not in self.settings

    def changed(self, change: Change) -> "Setup":
        """The change holds from the first iteration. One that the weights contradict raises LstmdbgError."""
        problem, settings = self.problem, {**self.settings, **change.settings}
        edits = [edit for edit in self.edits if not (isinstance(edit, Adjustment) and edit.setting in change.settings)]
        if change.data:
            problem = replace(problem, dataset=change.data(problem.dataset))
        elif all(SETTINGS[name].live for name in change.settings):
            problem = replace(problem, training=replace(problem.training, **change.settings))
        else:
            problem = load(check_settings(settings))
        # Edits of tensors name their shapes and their ops.
        if _shape(problem) != _shape(self.problem):
            edits = [edit for edit in edits if isinstance(edit, Adjustment)]
        return Setup(problem, settings, tuple(edits))


def _shape(problem: Problem) -> tuple[object, ...]:
    return problem.network.inputs, problem.network.outputs, problem.network.W_out is None, problem.training.batch
