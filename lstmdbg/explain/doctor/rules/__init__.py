"""The rules, causes before their effects. A finding can only be a symptom of one that comes before it."""

from collections.abc import Callable

from lstmdbg.explain.doctor.exam import Exam
from lstmdbg.explain.doctor.finding import Finding
from lstmdbg.explain.doctor.rules import cells, data, gradients, head, training

# A rule that is there twice is a cause in its first form, and may be an effect in its second.
_CHECKS: tuple[Callable[[Exam], Finding | None], ...] = (
    data.column_without_values,
    data.nonfinite_input,
    head.head_loss_mismatch,
    training.precision,
    cells.unbounded_activation,
    data.padding_unmasked,
    data.large_constant_column,
    data.unscaled_input,
    head.target_unreachable,
    head.readout_mismatch,
    head.dead_by_design,
    gradients.exploding_by_itself,
    cells.saturated_init,
    cells.forget_collapse_at_start,
    training.learning_rate_high,
    gradients.exploding_gradient,
    cells.cell_drift,
    head.dead_output,
    cells.forget_collapse,
    training.learning_rate_low,
    gradients.vanishing_gradient,
    training.no_better_than_baseline,
    data.constant_column,
)


def findings_of(exam: Exam) -> list[Finding]:
    """One for each rule that holds. A suspicion that a trial may yet drop does not hide a later form of its rule."""
    found: list[Finding] = []
    for check in _CHECKS:
        finding = check(exam)
        if finding and not any(each.rule == finding.rule and each.unproven != "dropped" for each in found):
            found.append(finding)
    return found
