import multiprocessing
import os

import numpy as np
import pytest

from device_support import burst, images
from fcil_edge import Extractor, ExtractorError, NoClassesError, Predictor, StateError
from fcil_learning.predicting.own_head import OwnHead


def test_it_predicts_as_the_owner_does_and_follows_each_change(fcil_fleet):
    device = fcil_fleet.restart_device(0, extractor=fcil_fleet.extractor_file)
    with Predictor(fcil_fleet.device_state(0)) as predictor:
        with pytest.raises(NoClassesError):
            predictor.predict(images("cat", 1)[0])
        changes = [
            (lambda: fcil_fleet.teach(1, "cat", "dog"), ["cat", "dog"]),
            (lambda: device.learn(images("me", 2), "me", private=True), ["cat", "dog", "me"]),
            (lambda: device.correct(images("me", 2), "you"), ["cat", "dog", "you"]),
            (lambda: device.unlearn_class("you"), ["cat", "dog"]),
        ]
        for change, classes in changes:
            change()
            assert predictor.classes == classes
            for image in images("me", 1, seed=1) + images("cat", 1):
                assert predictor.predict(image).label == device.predict(image).label


@pytest.mark.fcil_fleet(1, background=False)
def test_it_takes_in_what_is_learned_without_solving_again(fcil_fleet, monkeypatch):
    device = fcil_fleet.restart_device(
        0, extractor=fcil_fleet.extractor_file, rounds=False, background=False
    )
    for label in "cat", "dog":
        device.learn(images(label, 100), label)
    device.share()
    solves, solve = [], OwnHead.solve
    monkeypatch.setattr(OwnHead, "solve", lambda *given: solves.append(1) or solve(*given))
    tried = [image for label in ("cat", "dog", "owl") for image in images(label, 2, seed=9)]

    def scores(front):
        return np.array([[best.score, best.novelty] for best in front.predict_all(tried)])

    with Predictor(fcil_fleet.device_state(0)) as predictor:
        assert predictor.classes == device.classes
        for label, options in ("owl", {}), ("cat", {"subject": "Tom"}), ("eel", {"private": True}):
            device.learn(images(label, 4, seed=1), label, **options)
            np.testing.assert_allclose(scores(predictor), scores(device), atol=1e-3)
        device.learn(images("bee", 5), "bee")
        device.share()  # With no rounds, only their group's mean is kept.
        assert predictor.predict(images("bee", 1, seed=9)[0]).label == "bee"
        assert len(solves) == 2

        frames = burst(images("fox", 1)[0], 36)
        device.learn(frames[:34], "fox")
        assert "fox" in predictor.classes
        earlier = len(solves)
        device.learn(frames[34:], "fox")  # These join parts that the Predictor has read already.
        assert predictor.predict(frames[0]).label == "fox"
        assert len(solves) == earlier + 1


def test_it_writes_nothing_and_needs_no_owner(alone, state):
    alone.learn(images("cat", 2), "cat")
    alone.close()
    before = {file: file.read_bytes() for file in state.iterdir()}
    with Predictor(state) as predictor:
        assert predictor.predict(images("cat", 1, seed=1)[0]).label == "cat"
    assert {file: file.read_bytes() for file in state.iterdir()} == before
    with pytest.raises(StateError, match="closed"):
        predictor.predict(images("cat", 1)[0])
    with pytest.raises(StateError, match="not a device's state folder"):
        Predictor(state / "nowhere")
    assert not (state / "nowhere").exists()


def test_it_is_given_an_extractor_that_the_owner_did_not_copy(fcil_fleet):
    fcil_fleet.teach(0, "cat")
    state, cat = fcil_fleet.device_state(0), fcil_fleet.image("cat")
    with Predictor(state) as predictor, pytest.raises(ExtractorError, match="give it the file"):
        predictor.predict(cat)
    with Predictor(state, extractor=Extractor(fcil_fleet.extractor_file)) as predictor:
        assert predictor.predict(cat).label == "cat"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_predict_while_the_owner_learns(alone, state):
    alone.learn(images("cat", 5), "cat")
    context, last = multiprocessing.get_context("fork"), images("class 19", 1, seed=1)[0]

    def serve():
        while predictor.predict(last).label != "class 19":
            pass

    with Predictor(state) as predictor:
        assert predictor.classes == ["cat"]
        workers = [context.Process(target=serve, daemon=True) for _ in range(2)]
        for worker in workers:
            worker.start()
        for number in range(20):
            alone.learn(images(f"class {number}", 5), f"class {number}")
        for worker in workers:
            worker.join(60)
        assert [worker.exitcode for worker in workers] == [0, 0]
