"""The figures of docs/benchmarks/teaching.md, through real devices and fleets.

    python benchmarks/teaching.py SECTION --data FOLDER --extractors FOLDER [--validation]

`local` needs 100 classes, and the other sections 12.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from accuracy import main
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from teaching_data import accuracy, photos_of, print_row, teach, unknown

from fcil_edge import Device
from fcil_fleet.simulation import camera, defaults
from fcil_proto.head import transform

SEEDS = range(5)


def views(lab, out):
    """Views made of 100 images: in one call, and an image a call."""
    data, rng = photos_of(lab), np.random.default_rng(0)
    scenes, steady = [data.picture(name) for name in data.drawn(3, 0)], np.ones(100)
    digits = defaults.digits().train.limited(100)
    cases = {
        name: [[lens.frame(scene, rng, light) for light in lights] for scene in scenes]
        for name, lens, lights in (
            ("fixed camera", camera.FIXED, steady),
            ("fixed camera, fading light", camera.FIXED, np.linspace(1.4, 0.2, 100)),
            ("hand-held", camera.HAND_HELD, steady),
        )
    }
    cases["digits"] = [digits.only(name).images for name in "0147"]
    cases["photos"] = [data.train_images[name][:100] for name in data.drawn(6, 0)]
    for case, classes in cases.items():
        draws = []
        for features in map(data.embed, classes):
            counts = []
            for calls in 1, len(features):
                with data.fleet(1) as fleet:
                    for part in np.array_split(features, calls):
                        teach(fleet[0], {"it": part})
                    fleet.sync()
                    counts += [fleet[0].progress()["it"].views, fleet[0].counts.shared]
                    recognised = 100 - unknown(fleet[0], {"it": features})
            draws.append([*counts, recognised])
        print_row(f"{case}: views and images shared at once; one by one; recognised", draws)


def bursts(lab, out):
    """15 objects of each class, as one frame or ten. Another device is tested on other objects."""
    data = photos_of(lab)
    pool = data.drawn(8, 0)
    filmed = {name: data.filmed(data.train_images[name][:15], 10) for name in pool}
    for frames in 1, 10:
        draws = []
        for seed in SEEDS:
            names = np.random.default_rng(seed).choice(pool, 6, replace=False).tolist()
            with data.fleet(2, {name: filmed[name][:: 10 // frames] for name in names}) as fleet:
                test, views = data.test(names), np.mean(list(fleet.status().views.values()))
                draws.append([accuracy(fleet[1], test), unknown(fleet[1], test), views])
        print_row(f"{frames} frames: accuracy, unknown, views of a class", draws)


def fixed_camera(lab, out):
    """Three classes differ faintly in a tenth of the frame. 20 frames are taught, and 30 tested."""
    data, draws = photos_of(lab), []
    others = {name: data.train(name)[:100] for name in data.drawn(6, 0)}
    for seed in range(4):
        frames = _fixed_camera_frames(data, seed)
        train, test = ({n: x[part] for n, x in frames.items()} for part in (np.s_[:20], np.s_[20:]))
        with data.lone_device() as alone, data.fleet(1, others) as fleet:
            teach(alone, train)
            with fleet.task():
                teach(fleet[0], train)
            draws.append(
                [_regression(train, test), accuracy(alone, test), accuracy(fleet[0], test)]
            )
    print_row("logistic regression, alone, in a fleet", draws)


def _fixed_camera_frames(data, seed):
    rng = np.random.default_rng(seed)
    scene, *things = (data.picture(name) for name in data.drawn(4, seed))
    side = round(len(scene) * 0.1**0.5)
    top, left = rng.integers(side // 4, len(scene) - 5 * side // 4, 2)
    patch, frames = np.s_[top : top + side, left : left + side], {}
    for name, thing in zip(("open", "ajar", "shut"), things, strict=True):
        picture = scene.astype(float)
        picture[patch] += 0.12 * (thing[patch] - picture[patch])
        lights = rng.uniform(0.5, 1.3, (50, 1)) * rng.uniform(0.9, 1.1, (50, 3))
        pixels = camera.as_pixels(picture)
        frames[name] = data.embed([camera.TREMOR.frame(pixels, rng, light) for light in lights])
    return frames


def _regression(train, test):
    """The accuracy of logistic regression on the standardised features."""
    (x, y), (test_x, test_y) = (
        (transform(np.vstack(list(part.values())), "sqrt-l2"), [n for n in part for _ in part[n]])
        for part in (train, test)
    )
    scale = StandardScaler().fit(x).transform
    return 100 * LogisticRegression(max_iter=500).fit(scale(x), y).score(scale(test_x), test_y)


def corrections(lab, out):
    """Six classes of 40 images. Twenty more of the first are taught as the second."""
    data, draws = photos_of(lab), []
    for seed in SEEDS:
        names = data.drawn(6, seed)
        known = {name: data.train(name, seed)[:40] for name in names}
        more, test = data.train(names[0], seed)[40:60], data.test(names)
        with data.fleet(2, known) as right, data.fleet(2, known) as wrong:
            expected = wrong.status().classes
            expected[names[0]]["samples"] += len(more)
            with right.task():
                right[0].learn_features(more, names[0])
            with wrong.task():
                doubted = len(wrong[0].learn_features(more, names[1]).doubted)
            figures = [accuracy(right[1], test), accuracy(wrong[1], test)]
            wrong.cut(0)
            wrong[0].correct_features(more, names[0])
            figures.append(accuracy(wrong[0], test))
            wrong.restore(0)
            wrong.sync()
            is_exact = wrong.status().classes == expected
            draws.append([*figures, accuracy(wrong[1], test), doubted, 100 * is_exact])
    print_row("never wrong, wrong, corrected offline, synced, doubted, counts exact", draws)


def local(lab, out):
    """Five classes are learned offline beside a fleet's 80, in four draws of the five."""
    data, draws = photos_of(lab), {1: [], 4: [], 30: []}
    old = data.test(data.classes[:80])
    with data.fleet(5, {name: data.train(name)[:200] for name in old}) as fleet:
        before = accuracy(fleet[1], old)
        for device in range(1, 5):
            fleet.cut(device)
            new = data.test(data.classes[75 + 5 * device :][:5])
            for images, figures in draws.items():
                teach(fleet[device], {name: data.train(name)[:images] for name in new})
                figures.append(
                    [accuracy(fleet[device], new), before - accuracy(fleet[device], old)]
                )
    for images, figures in draws.items():
        print_row(f"{images} images: the local classes, the fleet's loss", figures)


def thin(lab, out):
    """A class of five images joins four of 270, and another device is tested."""
    data, draws = photos_of(lab), []
    for seed in range(10):
        *names, new = data.drawn(5, seed)
        with data.fleet(2, {name: data.train(name, seed)[:270] for name in names}) as fleet:
            before = accuracy(fleet[1], data.test(names))
            with fleet.task():
                teach(fleet[0], {new: data.train(new, seed)[:5]})
            after = [accuracy(fleet[1], data.test(each)) for each in ([new], names)]
            draws.append([after[0], before - after[1]])
    print_row("recall, the others' loss", draws)


def offline(lab, out):
    """Six classes: a fleet has some images of each, and a device is taught more with no link."""
    data = photos_of(lab)
    for shared, more in (0, 15), (0, 300), (10, 290), (50, 50):
        draws = []
        for seed in SEEDS:
            test = data.test(data.drawn(6, seed))
            first, rest = (
                {name: data.train(name, seed)[part] for name in test}
                for part in (np.s_[:shared], np.s_[shared : shared + more])
            )
            with data.fleet(2, first if shared else None) as fleet, data.lone_device() as alone:
                fleet.cut(0)
                teach(fleet[0], rest)
                if not shared:
                    teach(alone, rest)
                unlinked = accuracy(fleet[0] if shared else alone, test)
                fleet.restore(0)
                fleet.sync()
                draws.append([unlinked, accuracy(fleet[1], test)])
        print_row(f"{shared} + {more} images: with no link, synced", draws)


def site(lab, out):
    """A darker, tinted, blurred site teaches five images of each of a fleet's six classes."""
    data, draws = photos_of(lab), []
    pool = data.drawn(10, 0)
    taught = {name: data.filmed(data.train_images[name][-5:], is_dim=True) for name in pool}
    tested = {name: data.filmed(data.test_images[name], is_dim=True) for name in pool}
    for seed in SEEDS:
        names = np.random.default_rng(seed).choice(pool, 6, replace=False).tolist()
        test = {name: tested[name] for name in names}
        with data.fleet(3, {name: data.train(name, seed)[:270] for name in names}) as fleet:
            figures = [accuracy(fleet[2], data.test(names)), accuracy(fleet[2], test)]
            fleet.cut(1)
            teach(fleet[1], {name: taught[name] for name in names})
            figures.append(accuracy(fleet[1], test))
            fleet.restore(1)
            fleet.sync()
            draws.append([*figures, accuracy(fleet[2], test), accuracy(fleet[1], test)])
    print_row("clean; at the site, the fleet's head and its own; both after a sync", draws)


def unknowns(lab, out):
    """The shares of known images, digits and noise that are `unknown`."""
    data, rng = photos_of(lab), np.random.default_rng(0)
    digits = {"": data.embed(defaults.digits().train.limited(10).images)}
    noise = {"": data.embed(list(rng.integers(0, 256, (30, 64, 64, 3), np.uint8)))}
    for classes in 2, 6, len(data.classes):
        for images in 10, 200:
            draws = []
            for seed in SEEDS if classes < 20 else [0]:
                test = data.test(data.drawn(classes, seed))
                with data.fleet(
                    2, {name: data.train(name, seed)[:images] for name in test}
                ) as fleet:
                    draws.append([unknown(fleet[1], each) for each in (test, digits, noise)])
            print_row(f"{classes} x {images}: known, digits, noise", draws)


def cost(lab, out):
    """Milliseconds for one more frame and the next prediction, and a lone device's peak memory."""
    data = photos_of(lab)
    for count in 6, len(data.classes):
        by_class = {name: data.train(name) for name in data.drawn(count, 0)}
        frames = [
            (name, x[n : n + 1]) for n in range(30) for name, x in data.test(by_class).items()
        ]
        with data.fleet(1, by_class) as fleet, data.lone_device() as alone:
            print_row(
                f"{count} classes: us an image to learn, to predict", [_bulk(alone, by_class)]
            )
            for place, device in ("in a fleet", fleet[0]), ("alone", alone):
                fleet.cut(0)
                times = [_milliseconds(device, *frame) for frame in frames[:180]]
                figures = np.quantile(times, [0.5, 0.95, 1])
                print_row(f"{count} classes {place}: median, 95th percentile, most ms", [figures])
        print_row(f"{count} classes alone: peak MiB", [[_peak_alone(data, by_class)]])


def _bulk(device, by_class):
    images, times = sum(map(len, by_class.values())), [time.thread_time()]
    teach(device, by_class)
    times.append(time.thread_time())
    accuracy(device, by_class)
    return 1e6 * np.diff([*times, time.thread_time()]) / images


def _milliseconds(device, name, feature):
    started = time.thread_time()
    teach(device, {name: feature})
    device.predict_features(feature)
    return 1e3 * (time.thread_time() - started)


def _peak_alone(data, by_class):
    with tempfile.TemporaryDirectory() as state:
        with Device(state, extractor=data.file) as device:
            teach(device, by_class)
        script, image = (
            Path(__file__).with_name("footprint.py"),
            data.test_images[data.classes[0]][0],
        )
        command = [sys.executable, script, "solve", state, image]
        return float(subprocess.run(command, capture_output=True, check=True).stdout)


if __name__ == "__main__":
    main(
        __doc__,
        views,
        bursts,
        fixed_camera,
        corrections,
        local,
        thin,
        offline,
        site,
        unknowns,
        cost,
    )
