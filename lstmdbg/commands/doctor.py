"""Automatic diagnosis."""

from lstmdbg.commands.parsing import whole_number
from lstmdbg.commands.registry import command
from lstmdbg.commands.result import Result
from lstmdbg.commands.shell import Shell


@command("Explain", "doctor", "[ITERATIONS]", "words")
def doctor(shell: Shell, text: str) -> Result:
    """Look for known faults, root cause first, and try their remedies on the side.

    It checks the data, and runs this branch from its start: for a fixed amount of work (at most 5,000 iterations) and
    at least to the cursor, or for ITERATIONS. The cursor, edits and breakpoints stay as they are. `result.rules` names
    the errors and warnings, as in `assert result.rules[0] == "unscaled-input"`; `result.findings` has the details.
    """
    from lstmdbg.explain.doctor.diagnosis import diagnose
    from lstmdbg.explain.doctor.setup import Setup
    from lstmdbg.views.doctor import doctor_data, doctor_report

    bound = whole_number(text, "a count of 1 or more iterations", least=1) if text else None
    session = shell.session
    setup = Setup(session.problem, shell.inputs.settings, session.timeline.edits)
    diagnosis = diagnose(setup, shell.control, session.position.iteration, bound)
    return Result(doctor_report(diagnosis), doctor_data(diagnosis))
