import math

from fcil_fleet.simulation.scoring import accuracy_figures
from fcil_learning.evaluation.metrics import TaskScore


def test_a_task_with_no_test_images_is_not_in_the_mean_of_forgetting():
    rows = [[80], [90, math.nan], [70, math.nan, 70]]
    scores = [TaskScore(len(row), row[0], row) for row in rows]
    assert accuracy_figures(scores)["average_forgetting"] == 20
