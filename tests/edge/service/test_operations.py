import io
import json
from dataclasses import asdict

import jsonschema
import numpy as np
import pytest
from PIL import Image

from fcil_edge import Device
from fcil_edge.service.operations import OPERATIONS
from service_support import FORM, Client, form, photos, served
from support import samples
from video_support import scene, write_video


def test_a_prediction_is_the_sdks(client, alone):
    for label in "cat", "dog", "owl":
        assert client.upload("learn", photos(label), label=label).json["learned"] == 8
    (image,) = photos("dog", 1, seed=1)
    expected = alone.predict(image, 2)
    reply = client.send("POST", "/v1/predict?top=2", image).json
    assert reply == asdict(expected) | {
        "unknown": expected.unknown,
        "top": [{"label": label, "score": score} for label, score in expected.top],
    }
    assert reply["label"] == "dog"
    among = client.upload("predict", [image], classes=["cat", "owl"]).json
    assert {item["label"] for item in among["top"]} == {"cat", "owl"}


def test_a_region_and_a_video_file(client):
    frames = [np.hstack([scene("cat", seed), scene("dog", seed)]) for seed in range(8)]
    clip = write_video(io.BytesIO(), frames, format="mp4").getvalue()
    assert client.send("POST", "/v1/learn?label=cat&region=0,0,0.5,1", clip).json["learned"] == 8
    right = ["0.5", "0", "1", "1"]
    assert client.upload("learn", [clip], label="dgo", region=right).json["similar"] == 7
    assert client.upload("correct", [clip], label="dog", region=right).json["changed"] == 8
    Image.fromarray(frames[0]).save(photo := io.BytesIO(), "PNG")
    assert client.upload("predict", [photo.getvalue()], region=right).json["label"] == "dog"
    assert client.upload("unlearn", [clip], region=right).json["changed"] == 8
    for wrong in "left", "0,0,1", "0,0,2,nan":
        reply = client.upload("predict", [photo.getvalue()], region=wrong).json
        assert (reply["error"], reply["message"][:14]) == ("bad_input", "region must be")


def test_the_status_has_the_devices_epsilon(client, tmp_path, tiny_file):
    assert client.get("status")["epsilon"] is None
    folder = tmp_path / "strict"
    with Device(folder, extractor=tiny_file, epsilon=4) as device, served(device, folder) as strict:
        assert strict.get("status")["epsilon"] == 4


def test_what_is_taught_reaches_the_fleet_and_can_be_taken_back(member, fleet):
    cats, dogs = photos("cat"), photos("dog")
    member.upload("learn", cats + dogs, label=["cat"] * 8 + ["wolf"] * 8)
    assert member.post("sync").json["shared"] == 16
    assert member.upload("correct", dogs, label="dog").json["changed"] == 8
    member.post("sync")
    fleet.sync()
    assert fleet[1].predict(photos("dog", 1, seed=1)[0]).label == "dog"
    taken_back = member.upload("unlearn", cats[:1]).json
    assert (taken_back["changed"], taken_back["others_withdrawn"]) == (1, 7)
    assert member.post("unlearn-class", label="dog").json["changed"] == 8
    assert member.post("sync").json["shared"] == 0


def test_private_images_and_one_subject_are_not_shared(member, fleet):
    member.send("POST", "/v1/learn", form(photos("cat"), label="cat", private="true"), FORM)
    member.upload("learn", photos("dog"), label="dog", subject="Rex")
    member.post("sync")
    assert samples(fleet) == {}
    progress = member.get("progress")["classes"]
    assert (progress["dog"]["views"], progress["dog"]["needed"]) == (1, 4)
    status = member.get("status")
    assert (status["name"], status["online"], status["floor"]) == ("Kitchen", True, 5)
    assert sorted(status["classes"]) == ["cat", "dog"]
    assert (status["counts"]["local"], status["counts"]["held"]) == (8, 8)


def test_an_addition_of_several_requests_is_relabelled_and_undone_whole(member, fleet):
    dogs = photos("dog", 6)
    number = member.upload("learn", dogs[:3], label="wolf", more=True).json["addition"]
    member.upload("learn", dogs[3:], label="wolf", addition=number)
    (listed,) = member.get("additions")["additions"]
    assert (listed["id"], listed["label"], listed["images"]) == (number, "wolf", 6)
    member.post("sync")
    assert member.post("relabel", addition=number, label="dgo").json["changed"] == 6
    assert member.post("rename-class", label="dgo", new_label="dog").json["changed"] == 6
    fleet.sync()
    assert samples(fleet)["dog"] == 6
    assert member.post("undo", addition=number).json["changed"] == 6
    assert member.post("sync").json["shared"] == 0
    assert member.post("undo", addition=99).failure == (400, "bad_input")


def test_adding_a_class_again_keeps_its_sharing(client):
    client.post("set-sharing", label="Straße", sharing="private")
    client.post("add-class", label="STRASSE")
    assert client.get("progress")["classes"]["Straße"]["sharing"] == "private"
    assert client.post("set-sharing", label="Straße", sharing="public").failure[0] == 400
    client.post("unlearn-class", label="Straße", keep_sharing=False)
    assert client.get("progress")["classes"] == {}


def test_a_page_link_gives_the_token_once_and_expires(client, monkeypatch):
    address, _, code = client.post("page-link").json["link"].partition("#")
    assert address == f"{client.url}/"
    assert code != client.token
    visitor = Client(client.url, code)
    assert visitor.post("sign-in").json == {"token": client.token}
    assert visitor.post("sign-in").failure == (401, "bad_token")
    monkeypatch.setattr("fcil_edge.service.access._LINK_SECONDS", 0)
    late = Client(client.url, client.post("page-link").json["link"].partition("#")[2])
    assert late.post("sign-in").failure == (401, "bad_token")


def test_vectors(client, alone):
    cats, dogs = (alone.extractor().embed(photos(label)).tolist() for label in ("cat", "dog"))
    client.post("learn-features", features=cats, label="cat", private=True)
    client.post("learn-features", features=dogs, label="wolf")
    assert client.post("correct-features", features=dogs, label="dog").json["changed"] == 8
    predictions = client.post("predict-features", features=[cats[0], dogs[0]]).json["predictions"]
    assert [item["label"] for item in predictions] == ["cat", "dog"]
    assert client.post("unlearn-features", features=dogs).json["changed"] == 8
    assert (alone.classes, alone.counts.local) == (["cat"], 8)
    whole_numbers = [[1] * len(cats[0])]
    assert client.post("learn-features", features=whole_numbers, label="7").json["learned"] == 1


@pytest.mark.parametrize("label", ["null", "true", "12", "a&b=c/d+e", "猫 🐈"])
def test_a_label_stays_text(client, alone, label):
    client.upload("learn", photos("cat", 1), label=label)
    assert alone.classes == [label]
    assert client.upload("predict", photos("cat", 1), classes=label).json["label"] == label


def test_one_bad_image_is_named_and_the_rest_are_learned(client):
    reply = client.upload("learn", [*photos("cat", 2), b"not an image"], label="cat")
    assert reply.failure == (422, "bad_image")
    assert "2.png" in reply.json["message"]
    assert (
        reply.json["result"]["learned"] == client.get("progress")["classes"]["cat"]["images"] == 2
    )


def test_the_sdks_errors_have_their_own_codes(member, fleet):
    assert member.upload("predict", photos("cat", 1)).failure == (409, "no_classes")
    fleet.cut(0)
    member.upload("learn", photos("cat"), label="cat")
    assert member.post("sync", timeout=0.05).failure == (504, "sync_timeout")
    assert member.upload("predict", photos("cat", 1), classes="owl").failure == (400, "bad_input")
    fleet[0].close()
    assert member.send("GET", "/v1/progress").failure == (503, "bad_state")


@pytest.mark.logs_errors
def test_a_bug_is_logged_and_not_shown(client, monkeypatch, caplog):
    monkeypatch.setattr("fcil_edge.teaching.progress.progress", lambda *_, **__: {}["a detail"])
    reply = client.send("GET", "/v1/progress")
    assert reply.failure == (500, "internal")
    assert b"a detail" not in reply.body
    assert "a detail" in caplog.text


def test_every_reply_fits_the_openapi_description(member, fleet):
    description = member.send("GET", "/openapi.json").json
    images = photos("cat")
    rows = fleet[0].extractor().embed(photos("dog")).tolist()
    replies = {
        "learn": member.upload("learn", images, label="cat"),
        "learn-features": member.post("learn-features", features=rows, label="dog"),
        "sync": member.post("sync"),
        "predict": member.upload("predict", images[:1]),
        "predict-features": member.post("predict-features", features=rows),
        "calibrate": member.upload("calibrate", images, rate=0.2),
        "calibrate-features": member.post("calibrate-features", features=rows, rate=0.2),
        "progress": member.send("GET", "/v1/progress"),
        "status": member.send("GET", "/v1/status"),
        "additions": member.send("GET", "/v1/additions"),
        "relabel": member.post("relabel", addition=2, label="wolf"),
        "rename-class": member.post("rename-class", label="wolf", new_label="hound"),
        "set-sharing": member.post("set-sharing", label="cat", sharing="open"),
        "add-class": member.post("add-class", label="owl"),
        "page-link": member.post("page-link"),
        "sign-in": member.post("sign-in"),
        "correct": member.upload("correct", images, label="lynx"),
        "correct-features": member.post("correct-features", features=rows, label="fox"),
        "unlearn": member.upload("unlearn", images),
        "unlearn-features": member.post("unlearn-features", features=rows),
        "unlearn-class": member.post("unlearn-class", label="fox"),
        "undo": member.post("undo", addition=1),
    }

    def check(reply, response):
        schema = response["content"]["application/json"]["schema"]
        jsonschema.validate(reply.json, schema | {"components": description["components"]})

    for operation in OPERATIONS:
        reply = replies[operation.path.removeprefix("/v1/")]
        entry = description["paths"][operation.path][operation.method.lower()]
        check(reply, entry["responses"][str(reply.status)])
    failure = description["components"]["responses"]["Failure"]
    check(member.upload("learn", [b"?"], label="cat"), failure)
    assert member.token not in json.dumps(description)
