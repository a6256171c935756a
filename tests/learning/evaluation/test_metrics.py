import subprocess
import sys

import pytest

from fcil_learning.evaluation.metrics import TaskScore, summary


def test_forgetting_is_best_minus_last_over_all_tasks_but_the_last():
    results = summary(
        [TaskScore(2, 80, [80]), TaskScore(3, 70, [85, 40]), TaskScore(4, 45, [55, 44, 9])]
    )
    assert results["average_accuracy"] == pytest.approx(65)
    assert results["final_accuracy"] == 45
    assert results["average_forgetting"] == pytest.approx((30 + 0) / 2)


def test_what_a_simulation_imports_needs_no_torch():
    code = "import sys; from fcil_learning.evaluation import metrics, scenario; "
    code += "print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_one_task_forgets_nothing():
    assert summary([TaskScore(2, 80, [80])])["average_forgetting"] == 0
