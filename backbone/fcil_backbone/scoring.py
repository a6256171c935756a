"""Scoring a whole network on the tasks so far."""

from fcil_backbone.hardware import Hardware
from fcil_backbone.network import Network
from fcil_datasets.splits import Split
from fcil_learning.evaluation.metrics import TaskScore, task_score


def score(
    network: Network, test: Split, tasks: list[list[str]], size: int, hardware: Hardware
) -> TaskScore:
    """Test `network` on the classes of `tasks`, which name its outputs in order."""
    classes = [name for task in tasks for name in task]
    network.move_to(hardware.processor)
    right, counts = [], []
    for task in tasks:
        pixels, labels = hardware.load(test.only(task), classes, size)
        right.append(int((network.predict(pixels) == labels).sum()))
        counts.append(len(labels))
    return task_score(len(classes), right, counts)
