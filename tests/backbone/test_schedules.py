from collections import Counter

import pytest

from fcil_backbone.schedules import image_size, round_rate
from fcil_backbone.settings import Recipe


def test_the_papers_rate_falls_tenfold_over_a_task():
    rates = [round_rate(Recipe(), round, 100) for round in (0, 100, 500)]
    assert rates == pytest.approx([0.1, 0.01, 0.01])


def test_a_trapezoid_rises_holds_and_falls():
    recipe = Recipe(schedule="trapezoid", rate=1, final_rate=1e-8)
    rates = [round_rate(recipe, round, 100) for round in (0, 4, 30, 65, 500)]
    assert rates == pytest.approx([0.2, 1, 1, 0.5, 1e-8])


def test_images_grow_to_their_size():
    sizes = [image_size(Recipe(first_scale=0.5), round, 100) for round in range(100)]
    assert sizes == sorted(sizes)
    assert Counter(sizes) == {16: 40, 24: 40, 32: 20}


@pytest.mark.parametrize("size", [8, 12, 20, 224])
@pytest.mark.parametrize("rounds", [1, 2, 3, 100])
def test_the_last_round_has_the_full_size(size, rounds):
    assert image_size(Recipe(size=size, first_scale=0.5), rounds - 1, rounds) == size
    assert image_size(Recipe(size=size), 0, rounds) == size
