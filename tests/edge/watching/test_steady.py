import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fcil_edge.watching.steady import SteadyAnswer
from fcil_learning.predicting.classifier import Prediction

RUNS = st.lists(st.tuples(st.sampled_from("abAB"), st.integers(1, 8)), max_size=12)


@given(RUNS)
def test_the_events_are_the_changes_among_answers_that_lasted(runs):
    """A capital stands for an unknown image that is nearest to that class."""
    looks, steady = "".join(letter * count for letter, count in runs), SteadyAnswer()
    events = [
        steady.add(number / 5, Prediction(letter.lower(), 0.9, 9 * letter.isupper(), []))
        for number, letter in enumerate(looks)
    ]
    alike = itertools.groupby(looks.replace("A", "?").replace("B", "?"))
    lasting = [answer for answer, own in alike if len(list(own)) >= 5]
    said = ["?" if event.unknown else event.label for event in events if event]
    assert said == [answer for answer, _ in itertools.groupby(lasting)]


def test_a_thing_near_the_limit_of_its_class_keeps_its_answer():
    steady, novelties = SteadyAnswer(), np.repeat([1.6, 1.9, 1.6, 2.4, 1.6, 1.9, 1.1], 5)
    events = [steady.add(n / 5, Prediction("a", 1, own, [])) for n, own in enumerate(novelties)]
    said = [(event.time, event.unknown) for event in events if event]
    assert said == [(0.8, False), (3.8, True), (6.8, False)]
