"""What a rule reports."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from lstmdbg.model.dataset import Dataset

if TYPE_CHECKING:
    from lstmdbg.explain.doctor.exam import Exam

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

# What a fault can lead to.
POOR_FIT = frozenset({"no-better-than-baseline", "vanishing-gradient", "learning-rate-low", "dead-output"})
BAD_TRAINING = POOR_FIT | {"learning-rate-high", "exploding-gradient", "forget-collapse", "cell-drift", "precision"}


@dataclass(frozen=True)
class Remedy:
    """A remedy that can be tried: settings, where None takes one away, or for arrays a change to the data."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    data: Callable[[Dataset], Dataset] | None = None
    label: str = ""

    def __str__(self) -> str:
        return self.label or " ".join(f"{name}={_spelled(value)}" for name, value in self.settings.items())


WITHOUT_EDITS = Remedy(label="undoing the edits of tensors")


def setting(**settings: Any) -> Remedy:
    return Remedy(settings)


def _spelled(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else value if isinstance(value, str) else str(value).lower()


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    summary: str
    evidence: str
    numbers: Mapping[str, Any]  # those of the evidence, for programs
    command: str
    remedy: str
    changes: Sequence[Remedy] = ()  # tried in turn, until one helps
    gauge: tuple[str, Callable[["Exam"], float]] | None = None  # compared before and after, beside the loss
    explains: frozenset[str] = POOR_FIT
    unproven: Literal["stands", "note", "dropped"] = "stands"  # what becomes of it if no change helps


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 or not share else f"{100 * share:.2g}%"
