"""What one call of `learn` takes, and what it reports."""

import threading

import numpy as np
import pytest

from device_support import images, of_kind, places
from fcil_edge import Doubt, InputError, LearnError
from fcil_edge.teaching import frames, learning
from fcil_proto.codec import encode
from fcil_proto.messages import Contribute, Update
from support import eventually, samples


def test_each_image_counts_once_and_has_one_class(alone):
    cats = images("cat", 4)
    assert alone.learn(cats + cats[:1], "cat").duplicates == 1
    assert alone.learn(cats, " CAT").learned == 0
    with pytest.raises(LearnError, match="learned before as 'cat'"):
        alone.learn(cats[0], "dog")
    with pytest.raises(LearnError, match="learned before as 'owl'"):
        alone.learn(images("owl", 1) * 2, ["owl", "dog"])
    assert (alone.counts.held, alone.classes) == (5, ["cat", "owl"])


def test_a_bad_image_is_named_and_the_rest_are_learned(alone, tmp_path):
    (tmp_path / "cut.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    given = [*images("cat", 2), tmp_path / "cut.png", None, *images("cat", 1, 1)]
    with pytest.raises(LearnError) as raised:
        alone.learn(given, ["cat"] * 5)
    assert raised.value.result.learned == alone.counts.held == 3
    assert sum("cut.png" in failure for failure in raised.value.result.failed) == 1


@pytest.mark.parametrize("labels", [["cat"], ["cat", 3.5], ["cat", ""], 0.7, None, np.eye(2)])
def test_bad_labels_are_refused_before_anything_is_learned(alone, labels):
    with pytest.raises(InputError):
        alone.learn(images("cat", 2), labels)
    assert alone.counts.held == 0


@pytest.mark.parametrize(
    "labels", [{"a.png": "cat", "b.png": "dog"}, {"cat", "dog"}, frozenset("ab")]
)
def test_labels_with_no_order_are_refused_by_their_type(alone, labels):
    rows = alone.extractor().embed(images("cat", 2))
    for call, given in (alone.learn, images("cat", 2)), (alone.learn_features, rows):
        with pytest.raises(InputError, match=f"labels are a {type(labels).__name__}"):
            call(given, labels)
    with pytest.raises(InputError, match="images are a set"):
        alone.learn({"a.png", "b.png"}, ["cat", "dog"])
    assert alone.classes == []


def test_a_dicts_keys_and_values_are_in_order(alone):
    by_label = {label: images(label, 1)[0] for label in ("cat", "dog")}
    alone.learn(by_label.values(), by_label.keys())
    assert alone.predict(by_label["dog"]).label == "dog"


def test_a_generator_that_reuses_its_buffer_and_then_fails_loses_nothing(alone):
    def camera():
        buffer = np.empty((16, 16, 3), np.uint8)
        for frame in images("cat", 300):
            buffer[:] = frame
            yield buffer
        raise OSError("the camera is gone")

    with pytest.raises(OSError, match="camera"):
        alone.learn(camera(), "cat")
    assert alone.counts.held == 300


def test_an_endless_generator_holds_up_neither_earlier_images_nor_its_own(fcil_fleet, monkeypatch):
    monkeypatch.setattr(frames, "_STREAM_SECONDS", 0.01)
    monkeypatch.setattr(learning, "_SHARE_SECONDS", 0.2)
    device, started, stop = fcil_fleet[0], threading.Event(), threading.Event()

    def camera():
        started.set()
        while not stop.wait(0.002):
            yield fcil_fleet.image("dog")

    fcil_fleet.cut(0)
    device.learn(images("cat", 10), "cat")
    recording = threading.Thread(target=device.learn, args=(camera(), "dog"))
    recording.start()
    try:
        started.wait()
        fcil_fleet.restore(0)
        eventually(lambda: samples(fcil_fleet).get("cat") == 10 and "dog" in samples(fcil_fleet))
        assert device.sync().classes == 2
    finally:
        stop.set()
        recording.join()


def test_features_from_elsewhere(alone):
    features = alone.extractor().embed(images("cat", 6))
    assert alone.learn_features(features, "cat").learned == 6
    assert alone.learn_features(features.astype(float), "cat").duplicates == 6
    assert alone.predict_features(features[0])[0].label == "cat"
    for bad in features[:, 1:], features * np.nan, features.astype(int), [[1.0], [1.0, 2.0]]:
        with pytest.raises(InputError):
            alone.learn_features(bad, "dog")


def test_spellings_of_one_name_are_one_class(fcil_fleet):
    fcil_fleet.teach(0, "Café")
    fcil_fleet.teach(1, " CAFE\u0301 ")
    assert samples(fcil_fleet) == {"Café": 20}
    assert fcil_fleet[1].classes == ["Café"]


@pytest.mark.parametrize("has_fleet", [True, False])
def test_a_doubted_label_is_reported_and_learned_all_the_same(request, has_fleet):
    device = (
        request.getfixturevalue("fcil_fleet")[0] if has_fleet else request.getfixturevalue("alone")
    )
    for label in "cat", "dog", "owl":
        device.learn(images(label, 40), label)
    if has_fleet:
        device.sync()
    given = [*images("cat", 2, seed=1), *images("eel", 1), *images("dog", 10, seed=1)]
    result = device.learn(given, ["cat", "cat", "eel", *["cat"] * 10])
    assert result.learned == 13
    assert len(result.doubted) >= 6
    assert set(result.doubted) <= {Doubt(index, "cat", "dog") for index in range(3, 13)}


def test_private_images_are_used_here_and_nothing_of_them_leaves(sent, fcil_fleet):
    device = fcil_fleet[0]
    fcil_fleet.teach(1, "cat", "dog")
    sent.clear()
    with fcil_fleet.task():
        device.learn(images("my diary", 30), "my diary", private=True)
        device.learn(images("cat", 30), "cat", private=True)
        device.learn(images("cat", 5, seed=1), "cat")
    device = fcil_fleet.restart_device(0)
    assert device.learn(images("my diary", 30), "my diary").duplicates == 30
    assert device.correct(images("my diary", 6), "my other diary").changed == 6
    device.sync()
    assert places(device) == (5, 0, 60)
    assert samples(fcil_fleet) == {"cat": 15, "dog": 10}
    assert "diary" in device.predict(images("my diary", 1, seed=1)[0]).label
    assert not any(b"diary" in encode(message) for message in sent)
    assert [sum(item.views) for m in of_kind(sent, Contribute) for item in m.classes] == [5]
    assert not of_kind(sent, Update)


def test_a_held_image_can_be_made_private_but_a_shared_one_cannot(fcil_fleet):
    device, cats, owls = fcil_fleet[0], images("cat", 5), images("owl", 5)
    device.learn(cats + owls[:4], ["cat"] * 5 + ["owl"] * 4)
    device.sync()
    assert device.learn(owls[0], "owl", private=True).duplicates == 1
    device.learn(owls[4], "owl")
    with pytest.raises(LearnError, match=r"shared already.*unlearn"):
        device.learn(cats[0], "cat", private=True)
    device.sync()
    assert places(device) == (5, 4, 1)


def test_views_are_scored_by_the_fleets_head_before_they_are_learned(sent, fcil_fleet):
    fcil_fleet.teach(1, "cat", "dog", count=20)
    device = fcil_fleet[0]
    device.learn(images("owl", 3), "owl")
    fcil_fleet.teach(1, "owl", count=20)
    sent.clear()
    given = images("cat", 4) + images("dog", 1) + images("eel", 5) + images("owl", 2, seed=1)
    device.learn(given, ["cat"] * 5 + ["eel"] * 5 + ["owl"] * 2)
    device.sync()
    (message,) = of_kind(sent, Contribute)
    guesses = {item.name: item.guesses for item in message.classes}
    (pairs,) = guesses.pop("cat")
    named = {message.guessed[place]: n for place, n in zip(pairs[::2], pairs[1::2], strict=True)}
    assert named == {"cat": 4, "dog": 1}
    # The head lacked eels, and had owls for only two of the five.
    assert guesses == {"eel": (), "owl": ()}
