import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fcil_learning.evaluation.scenario import Scenario, dirichlet_split
from fcil_proto.errors import InputError

NAMES = [f"{number:02}" for number in range(100)]


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("50+5x10", [50, *[10] * 5]),
        ("40+20x3", [40, *[3] * 20]),
        ("6", [6]),
        ("20,5,12", [20, 5, 12]),
    ],
)
def test_tasks_take_classes_in_name_order(text, sizes):
    scenario = Scenario.parse(text)
    tasks = scenario.tasks(NAMES[::-1])
    assert [len(task) for task in tasks] == sizes
    assert [name for task in tasks for name in task] == NAMES[: scenario.total]
    assert str(scenario) == text


def test_seed_1993_gives_the_order_of_the_literature():
    first, *_ = Scenario.parse("50+5x10").tasks(NAMES, order_seed=1993)
    assert first[:6] == ["68", "56", "78", "08", "23", "84"]


@pytest.mark.parametrize(
    "text", ["", "0", "50+5", "50+0x10", "50+5x0", "-3", "5x10", "5,,2", "5,0", "\u0665"]
)
def test_a_malformed_scenario_shows_the_form(text):
    with pytest.raises(InputError, match=r"Write 50\+5x10"):
        Scenario.parse(text)


def test_too_few_classes():
    with pytest.raises(InputError, match="needs 100 classes and the data has 10"):
        Scenario.parse("50+5x10").tasks(NAMES[:10])


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.sampled_from("abc"), max_size=60), st.integers(1, 9), st.floats(1e-3, 100))
def test_every_image_goes_to_exactly_one_device(labels, devices, alpha):
    shares = dirichlet_split(labels, devices, alpha, np.random.default_rng(0))
    again = dirichlet_split(labels, devices, alpha, np.random.default_rng(0))
    assert len(shares) == devices
    assert sorted(np.concatenate(shares)) == list(range(len(labels)))
    assert all(map(np.array_equal, shares, again))


def test_alpha_sets_how_uneven_a_class_is():
    def largest_share(alpha):
        return max(map(len, dirichlet_split(["a"] * 1000, 10, alpha, np.random.default_rng(0))))

    assert largest_share(1000) < 120
    assert largest_share(0.01) > 700


@pytest.mark.parametrize(("devices", "alpha"), [(0, 1), (2, 0), (2, np.nan), (2, np.inf)])
def test_an_impossible_split_is_refused(devices, alpha):
    with pytest.raises(InputError):
        dirichlet_split(["a"], devices, alpha, np.random.default_rng(0))
