"""A small part of benchmarks/real.py: real photos and clips, under the default extractor."""

import tarfile
from itertools import islice

import av
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter

from fcil_edge import Device, Extractor, InputError, Predictor
from fcil_export.export import export_extractor
from fcil_fleet import Fleet
from fcil_learning.views.scale import unrelated_pictures

STANDING_STILL = (85, 185), (250, 432), (520, 675), (770, 845), (945, 1170), (1262, 1340)
"""The frames in which each of six people stands still: model-labelled."""


class Real:
    def __init__(self, data, folder):
        self.data, self.folder, self.file = data, folder, folder / "extractor.onnx"
        with tarfile.open(data / "groceries.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        export_extractor(self.file, calibration=sorted(folder.glob("train/*/*"))[::10])
        self.extractor = Extractor(self.file)
        self.train, self.test = self.groceries("train"), self.groceries("test")
        clip = self.frames("one-by-one-person-detection.mp4")
        self.people = {f"person {n}": clip[a:b] for n, (a, b) in enumerate(STANDING_STILL)}

    def groceries(self, split, change=lambda image: image):
        return {
            own.name: self.extractor.embed(
                change(Image.open(file)) for file in sorted(own.iterdir())
            )
            for own in sorted((self.folder / split).iterdir())
        }

    def frames(self, name, step=1):
        with av.open(str(self.data / "clips" / name)) as container:
            frames = islice(container.decode(video=0), 0, None, step)
            return self.extractor.embed(frame.to_ndarray(format="rgb24") for frame in frames)


@pytest.fixture(scope="module")
def real(data_folder, tmp_path_factory):
    if not (data_folder / "real").exists():
        pytest.skip("set FCIL_TEST_DATA to a folder with real/groceries.tar.gz and real/clips")
    return Real(data_folder / "real", tmp_path_factory.mktemp("real"))


@pytest.fixture
def device(real, tmp_path):
    with Device(tmp_path, extractor=real.extractor) as opened:
        yield opened


@pytest.fixture
def fleet(real):
    with Fleet(2, extractor=real.file) as opened:
        yield opened


def teach(device, by_class, part=slice(None)):
    for name, features in by_class.items():
        device.learn_features(features[part], name)


def accuracy(device, by_class):
    named = (
        [best.label == name for best in device.predict_features(x)] for name, x in by_class.items()
    )
    return 100 * np.mean([np.mean(own) for own in named])


def unknown(device, by_class):
    flagged = ([best.unknown for best in device.predict_features(x)] for x in by_class.values())
    return 100 * np.mean([np.mean(own) for own in flagged])


def test_stills_of_one_person_stay_under_the_floor_and_ten_photos_reach_it(real, device):
    for file in sorted((real.data / "clips").glob("sign-*")):
        clip = real.frames(file.name)
        device.learn_features(clip[np.linspace(0, len(clip) - 1, 8).astype(int)], file.stem)
    teach(device, real.train, slice(10))
    progress = device.progress()
    assert all(own.needed for name, own in progress.items() if name.startswith("sign-"))
    assert np.mean([progress[name].needed == 0 for name in real.train]) >= 0.9


def test_views_are_the_same_in_one_call_or_in_many(real, device, tmp_path_factory):
    by_class = dict(islice(real.train.items(), 3)) | {"belt": real.frames("sign-walk.mkv", 2)}
    teach(device, by_class)
    with Device(tmp_path_factory.mktemp("slow"), extractor=real.extractor) as slow:
        for number in range(max(map(len, by_class.values()))):
            teach(slow, by_class, slice(number, number + 1))
        assert slow.progress() == device.progress()


def test_the_scale_is_the_calibration_images_but_never_that_of_one_scene(real, tmp_path):
    photo = np.asarray(Image.open(next((real.folder / "train").glob("*/*"))))
    options = {"size": 64, "features": "last", "precision": "float32"}
    scene = export_extractor(
        tmp_path / "a.onnx", calibration=[photo[n:] for n in range(8)], **options
    )
    unrelated = export_extractor(tmp_path / "b.onnx", **options)
    assert scene.info.scale == pytest.approx(unrelated.info.scale / 2)
    assert 0.35 < real.extractor.info.scale < 0.55


def test_the_teacher_is_as_good_as_a_listener_and_both_know_what_is_unknown(real, fleet):
    rng = np.random.default_rng(0)
    repeats = {name: x[:3] * rng.normal(1, 0.05, x[:3].shape) for name, x in real.train.items()}
    for by_class, part in (
        (real.train, slice(10)),
        (real.train, slice(10, None)),
        (repeats, slice(3)),
    ):
        with fleet.task():
            teach(fleet[0], by_class, part)
    assert accuracy(fleet[0], real.test) >= accuracy(fleet[1], real.test) - 1
    unrelated = real.people | {"patterns": real.extractor.embed(unrelated_pictures())}
    for device in fleet.devices:
        assert unknown(device, real.test) <= 12
        assert unknown(device, unrelated) >= 95


def test_people_at_a_fixed_camera_are_known_and_strangers_are_not(real, device):
    known, strangers = (dict(list(real.people.items())[part]) for part in np.s_[:4, 4:])
    teach(device, known, slice(20))
    later = {name: frames[20:] for name, frames in known.items()}
    assert accuracy(device, later) >= 99
    assert unknown(device, later) <= 10
    assert unknown(device, strangers) >= 85
    assert unknown(device, real.test) == 100


def test_a_dim_site_sets_its_own_limit_by_calibrating_or_by_teaching(real, fleet):
    def dim(image):
        return ImageEnhance.Brightness(image.filter(ImageFilter.GaussianBlur(2))).enhance(0.4)

    with fleet.task():
        teach(fleet[0], real.train)
    at_site = real.groceries("test", dim)
    later = {name: features[5:] for name, features in at_site.items()}
    device, sent = fleet[1], fleet[1].traffic.total
    assert unknown(device, later) > 40
    with pytest.raises(InputError, match="at least 19 images"):
        device.calibrate(sorted(real.folder.glob("test/*/*"))[:18])
    result = device.calibrate_features(np.vstack([own[:3] for own in at_site.values()]))
    assert (result.images, result.unknown) == (72, 3)
    assert (device.progress(), device.traffic.total) == ({}, sent)
    teaching = fleet.add_device()
    teach(teaching, at_site, slice(5))
    with Predictor(fleet.device_state(1), extractor=real.file) as reader:
        for each in fleet.restart_device(1), reader, teaching:
            assert unknown(each, later) <= 15
            assert unknown(each, real.people) >= 90
