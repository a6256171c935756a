"""Sentences on the classes that a run did not learn, or could not score."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fcil_edge.teaching.results import Progress
from fcil_edge.teaching.tables import listed
from fcil_fleet.simulation.experiment import Experiment
from fcil_learning.masking.batching import BATCH_DEVICES, BATCH_VIEWS


def why_not_learned(
    name: str, devices: Sequence[Mapping[str, Progress]], floor: int, experiment: Experiment
) -> str:
    """Return why the last head lacks the class `name`, from each device's progress."""
    holders = [progress[name] for progress in devices if name in progress]
    reasons = sorted({item.reason for holder in holders for item in holder.left_out})
    if not holders:
        return "no device was left with an image of it"
    if "unfilled" in reasons:
        views = max(BATCH_VIEWS, floor, experiment.settings.get("batch_views", 0))
        needed = f"at least {views} views of a class, from at least {BATCH_DEVICES} devices"
        with_noise = ", and enough views to outweigh its noise" if experiment.epsilon else ""
        return f"a masked sum needs {needed}{with_noise}"
    if reasons:
        return f"the aggregator left its images out as {' or '.join(reasons)}"
    if all(holder.needed for holder in holders):
        return f"no device has the {floor} distinct views that the floor asks for"
    return "the devices that could share it were offline"


def not_learned_notes(reasons: Mapping[str, str]) -> list[str]:
    """Return a sentence for each reason that classes were not learned. `reasons` is by class."""
    by_reason = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name)
    return [f"Not learned: {listed(names)}, since {why}." for why, names in by_reason.items()]
