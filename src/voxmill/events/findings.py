"""What scoring found in a dataset of events, in plain words."""

from collections.abc import Mapping

from voxmill.metrics.events import ClassificationResult, HeadResult, RegressionResult
from voxmill.metrics.scorer import Scores
from voxmill.report.findings import DatasetFindings, Finding, counted, percent
from voxmill.tasks.events import Events


def describe_heads(task: Events, heads: Mapping[str, HeadResult], trivial: Scores, worst: list[str]) -> DatasetFindings:
    """Return a finding for each head."""
    findings = []
    for name, head in heads.items():
        counts = {"events": len(head.truth)}
        if isinstance(head, ClassificationResult):
            counts["right"] = int(head.right.sum())
        findings.append(Finding(name, _describe(head), f"{task.heads[name].ranking}/{name}", counts))
    return DatasetFindings(findings, trivial, worst)


def _describe(head: HeadResult) -> str:
    events = counted(len(head.truth), "event")
    if isinstance(head, ClassificationResult):
        right = int(head.right.sum())
        commonest = head.confusion().sum(axis=1).max()
        return (
            f"{right:,} of {events} ({percent(right, len(head.truth))}) got the right class. "
            f"Always answering the commonest class would get {percent(commonest, len(head.truth))}."
        )
    scores = head.scores()
    trivial = head.trivial().scores()
    if isinstance(head, RegressionResult):
        return (
            f"For half of the {events}, {head.label} is within {scores['median_absolute_error']:.3g} of the truth. "
            f"Always answering the median would be within {trivial['median_absolute_error']:.3g}."
        )
    return (
        f"For half of the {events}, the direction is within {scores['angular_error']:.3g} degrees of the truth. "
        f"Always answering the mean direction would be within {trivial['angular_error']:.3g}."
    )
