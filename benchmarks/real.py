"""The figures of docs/benchmarks/real-data.md, through real devices and fleets.

    python benchmarks/real.py SECTION... --data FOLDER --cache FOLDER [--tuning]

benchmarks/real_data.py says what the data folder holds. Clips need `pip install av`.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np
from real_data import EXTRACTORS, STANDING_STILL, RealData
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from teaching_data import accuracy, share, teach, unknown

from fcil_edge import Device, Extractor
from fcil_fleet import Fleet
from fcil_learning.views.assignment import ClassViews, radius_in_bits, signatures_of
from fcil_proto.head import transform

FLOOR = 5


def first(by_class, count, seed=0):
    """So many images of each class, drawn at random; and the others."""
    shuffled = {name: np.random.default_rng(seed).permutation(x) for name, x in by_class.items()}
    parts = np.s_[:count], np.s_[count:]
    return ({name: x[part] for name, x in shuffled.items() if len(x[part])} for part in parts)


@contextlib.contextmanager
def taught_fleet(data, by_class, *, is_open=False):
    """Its first device has taught these, and the second only listens."""
    with Fleet(2, extractor=data.file, timeout=600) as fleet:
        with fleet.task():
            for name in by_class if is_open else ():
                fleet[0].set_sharing(name, "open")
            teach(fleet[0], by_class)
        yield fleet


def peers(train, test):
    """Logistic regression and the nearest neighbour, on the same features in one place."""
    x, y = np.vstack(list(train.values())), [name for name in train for _ in train[name]]
    models = {
        "logistic regression": make_pipeline(StandardScaler(), LogisticRegression(max_iter=300)),
        "nearest neighbour": KNeighborsClassifier(1),
    }
    figures = {}
    for label, model in models.items():
        model.fit(transform(x, "sqrt-l2"), y)
        recalls = [
            np.mean(model.predict(transform(own, "sqrt-l2")) == n) for n, own in test.items()
        ]
        figures[label] = 100 * np.mean(recalls)
    return figures


def views(data):
    """How often a class reaches the floor, in percent."""

    def reaches(file, draws):
        radius = radius_in_bits(Extractor(file).scale)
        numbers = (ClassViews([], 0, radius).assign(signatures_of(x, exact=False)) for x in draws)
        return 100 * np.mean([len(set(own)) >= FLOOR for own in numbers])

    def eight_stills(clip):
        steps = range(1, len(clip) // 7 + 1)
        return [clip[start::step][:8] for step in steps for start in range(len(clip) - 7 * step)]

    def tens(by_class):
        draws = [next(first(by_class, 10, seed)).values() for seed in range(5)]
        return [x for draw in draws for x in draw if len(x) == 10]

    by_clip = [reaches(data.file, eight_stills(clip.features)) for clip in data.signing()]
    return {
        "eight stills of one person, over all even spacings": np.mean(by_clip),
        "clips in which some spacing does": 100 * np.mean(np.greater(by_clip, 0)),
        "ten photos of a grocery": reaches(data.file, tens(data.groceries("train"))),
        "ten digits": reaches(data.file_for_digits, tens(data.digits())),
    }


def teacher(data):
    """Ten photos of each class are shared, and then the rest, with a few near repeats."""
    rng, figures = np.random.default_rng(0), {}
    sets = {
        "groceries": (data.groceries("train"), data.groceries("test")),
        "amazon": tuple(first(data.office("amazon"), 60)),
        "Caltech": tuple(first(data.office("Caltech"), 60)),
    }
    for name, (train, test) in sets.items():
        some, rest = first(train, 10)
        repeats = {n: x[:3] * rng.normal(1, 0.05, x[:3].shape) for n, x in some.items()}
        with taught_fleet(data, some) as fleet:
            with fleet.task():
                teach(fleet[0], rest)
                teach(fleet[0], repeats)
            found = {"teacher": accuracy(fleet[0], test), "listener": accuracy(fleet[1], test)}
        figures |= {f"{name}: {who}": value for who, value in (found | peers(train, test)).items()}
    return figures


def few_photos(data):
    """Five photos of each grocery, in three draws."""
    test, draws = data.groceries("test"), []
    for seed in range(3):
        train, figures = next(first(data.groceries("train"), 5, seed)), {}
        for sharing in "blended", "open":
            with taught_fleet(data, train, is_open=sharing == "open") as fleet:
                figures[sharing] = accuracy(fleet[1], test)
                figures[f"{sharing}: classes shared"] = 100 * len(fleet[1].classes) / len(train)
        draws.append(figures | peers(train, test))
    return {label: np.mean([draw[label] for draw in draws]) for label in draws[0]}


def clips(data):
    """Six hand-held clips are open, and taught from every other second, beside the groceries."""
    taught, others = {}, {}
    for name, (features, fps) in data.hand_held().items():
        is_taught = np.arange(len(features)) // fps % 2 == 0
        taught[f"my {name}"], others[f"my {name}"] = features[is_taught], features[~is_taught]
    with taught_fleet(data, data.groceries("train")) as fleet:
        before = accuracy(fleet[1], data.groceries("test"))
        with fleet.task():
            for name, features in taught.items():
                fleet[0].set_sharing(name, "open")
                fleet[0].learn_features(features, name, subject=name)
        named = share(fleet[1], others, lambda name, best: best.label == name and not best.unknown)
        lost = before - accuracy(fleet[1], data.groceries("test"))
    return {"other frames that another device names": named, "the groceries lose": lost}


def unknowns(data):
    """The share that is unknown, in a fleet of groceries."""
    unrelated, figures = data.office("Caltech") | {"": data.fixed_camera().features[::20]}, {}
    for photos, count in ("all", None), ("five open", 5):
        train = next(first(data.groceries("train"), count))
        with taught_fleet(data, train, is_open=bool(count)) as fleet:
            figures[f"{photos} photos: known"] = unknown(fleet[1], data.groceries("test"))
            figures[f"{photos} photos: unrelated"] = unknown(fleet[1], unrelated)
    return figures


def site(data):
    """A fleet that was taught on `amazon` meets another camera, in five draws of its photos."""
    groceries, draws = next(first(data.groceries("test"), 5)), []
    with taught_fleet(data, data.office("amazon")) as fleet:
        for seed in range(5):
            own, test = first(data.other_site(), 5, seed)
            calibrated, teaching = fleet.add_device(), fleet.add_device()
            calibrated.calibrate_features(np.vstack(list(own.values())))
            teach(teaching, own, private=True)
            devices = {"as it comes": fleet[1], "calibrated": calibrated, "taught": teaching}
            draws.append({})
            for how, device in devices.items():
                draws[-1] |= {
                    f"{how}: accuracy": accuracy(device, test),
                    f"{how}: known things unknown": unknown(device, test),
                    f"{how}: groceries unknown": unknown(device, groceries),
                }
        with fleet.task():
            teach(fleet[1], own)
        shared = {
            "taught and shared: known things unknown": unknown(fleet[1], test),
            "taught and shared: groceries unknown": unknown(fleet[1], groceries),
        }
    return {label: np.mean([draw[label] for draw in draws]) for label in draws[0]} | shared


def people(data):
    """Four of six people are taught from 2 s each, in each of six turns, on a lone device."""
    (features, fps), draws = data.fixed_camera(), []
    visits = {f"person {n}": features[start:end] for n, (start, end) in enumerate(STANDING_STILL)}
    if data.is_tuning:  # There is only this clip, so the rule is set on it backwards.
        visits = {name: own[::-1] for name, own in visits.items()}
    extractor, frames = Extractor(data.file), round(2 * fps)
    for turn in range(len(visits)):
        names = np.roll(list(visits), turn).tolist()
        later = {name: visits[name][frames:] for name in names[:4]}
        with tempfile.TemporaryDirectory() as state, Device(state, extractor=extractor) as device:
            teach(device, {name: visits[name][:frames] for name in names[:4]})
            strangers = unknown(device, {name: visits[name] for name in names[4:]})
            draws.append([accuracy(device, later), unknown(device, later), strangers])
    labels = "later frames named", "later frames unknown", "strangers' frames unknown"
    return dict(zip(labels, np.mean(draws, axis=0), strict=True))


def compare_extractors(description, *sections):
    """Run the sections that the command line names, and print a table for each."""
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="+", choices=by_name)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True, help="for extractors and features")
    parser.add_argument("--extractors", nargs="+", choices=EXTRACTORS, default=list(EXTRACTORS))
    parser.add_argument("--tuning", action="store_true", help="other classes, clips and cameras")
    arguments = parser.parse_args()
    sets = [
        RealData(arguments.data, arguments.cache, name, is_tuning=arguments.tuning)
        for name in arguments.extractors
    ]
    for name in arguments.sections:
        columns = [by_name[name](data) for data in sets]
        print(f"| {name} | {' | '.join(arguments.extractors)} |")
        for label in columns[0]:
            print(f"| {label} | {' | '.join(f'{own[label]:.1f}' for own in columns)} |", flush=True)


if __name__ == "__main__":
    compare_extractors(__doc__, views, teacher, few_photos, clips, unknowns, site, people)
