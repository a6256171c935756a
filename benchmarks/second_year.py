"""The figures for a fleet's later life: upgrades, moving to another fleet, and ageing.

    python benchmarks/second_year.py SECTION... --data FOLDER --cache FOLDER [--tuning]

The folders are those of benchmarks/real.py. `drift` makes its own data.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from real import first, taught_fleet
from real_data import EXTRACTORS, RealData
from teaching_data import accuracy, print_row, teach

from fcil_edge import Device
from fcil_fleet import Fleet

PHOTOS = 15
SENSOR_LEVELS = {"low": 100, "middle": 130, "high": 160}


def photos(data, count=PHOTOS, seed=0):
    return next(first(data.groceries("train"), count, seed))


def fresh_fleet(data, train, *, rounds=True):
    with Fleet(2, extractor=data.file, rounds=rounds, timeout=600) as fleet:
        with fleet.task():
            teach(fleet[0], train)
        return accuracy(fleet[1], data.groceries("test"))


def upgrade(sets, seeds):
    """Every photo is learned again under both extractors."""
    print("| From and to | Before | Moved, in % of draws | After | Fresh | Fresh, with no rounds |")
    for old, new in itertools.combinations(sorted(sets, key=lambda data: data.name != "fast"), 2):
        draws = []
        for seed in seeds:
            train, paired = photos(old, seed=seed), photos(new, seed=seed)
            with taught_fleet(old, train) as fleet:
                before = accuracy(fleet[1], old.groceries("test"))
                fleet.upgrade(new.file)
                with fleet.task():
                    for name, rows in train.items():
                        fleet[0].learn_features(rows, name, paired=paired[name])
                has_moved = fleet.status().upgrade is None
                after = accuracy(fleet[1], (new if has_moved else old).groceries("test"))
            fresh = fresh_fleet(new, paired), fresh_fleet(new, paired, rounds=False)
            draws.append([before, 100 * has_moved, after, *fresh])
        print_row(f"{old.name} to {new.name}", draws)


def leave(sets, seeds):
    """The teacher moves to an empty fleet; and one half of the products joins the other."""
    print("| Extractor | First fleet | With no rounds | Moved to a new one | Two halves, merged |")
    for data in sets:
        draws = []
        for seed in seeds:
            train = photos(data, seed=seed)
            halves = [dict(list(train.items())[start::2]) for start in (0, 1)]
            fresh = fresh_fleet(data, train), fresh_fleet(data, train, rounds=False)
            draws.append([*fresh, moved(data, train, {}), moved(data, *halves)])
        print_row(data.name, draws)


def moved(data, brought, known):
    with taught_fleet(data, brought) as old, taught_fleet(data, known) as new:
        old[0].leave()
        old[0].close()
        with Device(old.device_state(0), new.operator.invite()) as device:
            device.sync(600)
        new.sync()
        return accuracy(new[1], data.groceries("test"))


def newest_views(sets, seeds):
    """What a class loses if `max_age` leaves it only so many views: amazon's ten classes."""
    counts = 10, 20, 30, 60
    print(f"| Views a class | {' | '.join(map(str, counts))} |")
    for data in sets:
        draws = []
        for seed in seeds:
            train, test = first(data.office("amazon"), max(counts), seed)
            draws.append([])
            for count in counts:
                with taught_fleet(data, {name: x[:count] for name, x in train.items()}) as fleet:
                    draws[-1].append(accuracy(fleet[1], test))
        print_row(data.name, draws)


def drift(sets, seeds):
    """Three devices teach three levels of a sensor, and then again, shifted by their spacing."""
    print("| Fleet | The worst class's recall on any device | Once the first task is dropped |")
    for privacy in "floor", "masked":
        print_row(privacy, [_drifted(privacy, np.random.default_rng(seed)) for seed in seeds])


def _drifted(privacy, rng):
    def readings(shift, count):
        return {name: rng.normal(at + shift, 5, (count, 4)) for name, at in SENSOR_LEVELS.items()}

    def worst():
        return min(accuracy(device, dict([item])) for device in fleet.devices for item in test)

    test = readings(30, 1000).items()
    with Fleet(3, features=4, privacy=privacy) as fleet:
        for shift in 0, 30:
            with fleet.task():
                for device in fleet.devices:
                    teach(device, readings(shift, 30))
        before = worst()
        fleet.operator.drop(before_task=1)
        fleet.sync()
        return before, worst()


def main():
    by_name = {section.__name__: section for section in (upgrade, leave, newest_views, drift)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=by_name)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True, help="for extractors and features")
    parser.add_argument("--extractors", nargs="+", choices=EXTRACTORS, default=list(EXTRACTORS))
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--tuning", action="store_true", help="other products")
    arguments = parser.parse_args()
    sets = [
        RealData(arguments.data, arguments.cache, name, is_tuning=arguments.tuning)
        for name in arguments.extractors
    ]
    for name in arguments.sections:
        by_name[name](sets, range(arguments.draws))


if __name__ == "__main__":
    main()
