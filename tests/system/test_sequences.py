"""Three real devices and their operator do things at random, beside a model of the promises."""

import random
from collections import Counter

import pytest

from device_support import images, losing_what_follows, places, stored
from fcil_aggregator.store import classes
from fcil_fleet.testing.fleet import Fleet
from fcil_fleet.testing.tiny import tiny_extractor
from reference_model import FLOOR, STRICTEST_FIRST, ModelDevice, count_views
from support import let_days_pass, samples

THINGS = "cat", "owl"
LABELS = [f"{thing} {letter}" for thing in THINGS for letter in "abc"]
"""Labels of one thing are mixed up freely, so a prediction is right if it names the thing."""
ROUNDS = 16
MANY = [(image, f"other {n}") for n in range(100) for image in images(f"other {n}", 5)]
"""Enough groups for an upgrade to finish."""


def thing_of(label):
    return label.split()[0]


class App:
    """Makes each call on a real device and on its model."""

    def __init__(self, fleet, number, rng, log):
        self.fleet, self.number, self.rng, self.log = fleet, number, rng, log
        self.model = ModelDevice(is_masked=fleet.helper is not None)

    @property
    def device(self):
        return self.fleet[self.number]

    def act(self, *names):
        name = self.rng.choice(names)
        if name != "learn" and not self.model.labels():
            name = "learn"
        self.log.append((self.number, name, getattr(self, name)()))
        # Twice the floor would make two groups, and the docs do not say which images each gets.
        model = self.model
        if any(count_views(model.due_sets(own)[-1]) >= FLOOR for own in self._held_labels()):
            self.sync()

    def _held_labels(self):
        return [label for label in self.model.labels() if self.model.held(label)]

    def sync(self):
        self.device.sync()
        self.model.sync()

    def _other_label(self, label):
        same_thing = [own for own in LABELS if thing_of(own) == thing_of(label)]
        return self.rng.choice([own for own in same_thing if own != label])

    def _some_photo(self):
        return self.rng.choice([photo for photo in self.model.photos if photo.label])

    def learn(self):
        rng, label = self.rng, self.rng.choice(LABELS)
        given = images(thing_of(label), rng.choice([1, 2, 3, 5, 6]), seed=rng.getrandbits(40))
        subject = f"subject {len(self.log)}" if rng.random() < 0.2 else None
        private = rng.random() < 0.15
        result = self.device.learn(given, label, subject=subject, private=private)
        assert result.learned == len(given)
        self.model.learn(given, label, result.addition, subject, private)
        return label, len(given), subject, private

    def learn_again(self):
        label = self._some_photo().label
        whole = self.whole_photos(label)
        assert self.device.learn([photo.pixels for photo in whole], label).duplicates == len(whole)
        return label

    def whole_photos(self, label):
        """Those that are not in a withdrawn group."""
        own = self.model.of_class(label)
        return [photo for photo in own if not photo.group or self.model.wanted(photo.group)]

    def _change_photo(self, is_unlearned):
        photo = self._some_photo()
        if photo.subject:
            return None
        old, new = photo.label, None if is_unlearned else self._other_label(photo.label)
        result = (
            self.device.correct(photo.pixels, new) if new else self.device.unlearn(photo.pixels)
        )
        assert result.changed == 1
        self.model.relabel([photo], new)
        return self.model.photos.index(photo), old, new

    def correct(self):
        return self._change_photo(is_unlearned=False)

    def unlearn(self):
        return self._change_photo(is_unlearned=True)

    def undo(self):
        number = self._some_photo().addition
        own = self.model.of_addition(number)
        (listed,) = (item for item in self.device.additions() if item.id == number)
        result = self.device.undo(number)
        assert result.changed == listed.images == len(own)
        assert result.others_withdrawn == listed.others_withdrawn
        self.model.relabel(own, None)
        return number

    def relabel(self):
        photo = self._some_photo()
        label = self._other_label(photo.label)
        self.device.relabel(photo.addition, label)
        self.model.relabel(self.model.of_addition(photo.addition), label)
        return photo.addition, label

    def rename_class(self):
        label = self._some_photo().label
        new = self._other_label(label)
        assert self.device.rename_class(label, new).changed == len(self.model.of_class(label))
        self.model.rename(label, new)
        return label, new

    def unlearn_class(self):
        label = self._some_photo().label
        assert self.device.unlearn_class(label).changed == len(self.model.of_class(label))
        self.model.unlearn_class(label)
        return label

    def set_sharing(self):
        label, sharing = self.rng.choice(LABELS), self.rng.choice(STRICTEST_FIRST)
        before = self.device.progress(own_labels=True)
        if any(own.fleet_name == label for own in before.values()):
            return None  # It would speak for those labels too.
        self.device.set_sharing(label, sharing)
        self.model.set_sharing(label, sharing)
        return label, sharing

    def restart(self):
        self.fleet.restart_device(self.number)


CALLS = [
    *["learn"] * 6,
    *["set_sharing", "relabel", "correct"] * 2,
    *("learn_again", "unlearn", "undo", "rename_class", "unlearn_class", "restart", "sync"),
]


class Run:
    def __init__(self, fleet, seed):
        self.fleet, self.rng, self.log = fleet, random.Random(seed), []
        self.apps = [App(fleet, number, self.rng, self.log) for number in range(3)]
        self.merged = {}
        """The class that each merged label is in."""
        self.blocked = set()

    def name_of(self, label):
        return self.name_of(self.merged[label]) if label in self.merged else label

    def expected_samples(self):
        found = Counter()
        for app in self.apps:
            for label, count in app.model.in_fleets_head().items():
                found[self.name_of(label)] += count * (self.name_of(label) not in self.blocked)
        return +found

    def samples(self):
        return +Counter({k: n for k, n in samples(self.fleet).items() if k in LABELS})

    def sync(self):
        self.fleet.sync()
        for app in self.apps:
            app.model.sync()
        # A class that loses its last group is deleted, with all its names.
        with self.fleet.operator.database.snapshot() as db:
            aliases = classes.aliases(db)
        self.merged = {name: into for name, into in self.merged.items() if name in aliases}

    # The operator's commands, each after a sync

    def merge(self):
        thing = self.rng.choice(THINGS)
        names = sorted(name for name in self.samples() if thing_of(name) == thing)
        if len(names) > 1:
            source, target = self.rng.sample(names, 2)
            self.fleet.operator.merge_classes(source, target)
            self.merged[source] = target
            return source, target
        return None

    def split(self):
        if self.merged:
            name = self.rng.choice(sorted(self.merged))
            self.fleet.operator.split_class(name)
            return name, self.merged.pop(name)
        return None

    def remove(self):
        names = sorted(self.samples().keys() - set(self.merged.values()))
        if not names:
            return None
        self.fleet.operator.remove_class(name := self.rng.choice(names))
        for group in (group for app in self.apps for group in app.model.groups):
            if group.told == name:
                group.removed_as, group.is_dropped = name, False
        return name

    def drop_and_accept(self):
        app, operator = self.rng.choice(self.apps), self.fleet.operator
        for command, is_dropped in (operator.drop, True), (operator.accept, False):
            command(f"device-{app.number}")
            for group in app.model.groups:
                group.is_dropped = is_dropped
            self.sync()
            self.check()
        return app.number

    def drop_old_tasks(self):
        """Only what the newest task brings is left."""
        app, operator = self.rng.choice(self.apps), self.fleet.operator
        by_task = self.rng.random() < 0.5
        older = {"before_task": self.fleet.status().task} if by_task else {"older_than": "1d"}
        old = [group for own in self.apps for group in own.model.groups]
        let_days_pass(operator, 2)
        app.act("learn")
        self.sync()
        for command, is_dropped in (operator.drop, True), (operator.accept, False):
            command(**older)
            for group in old:
                group.is_dropped = is_dropped
            self.sync()
            self.check()
        return older

    def block_and_unblock(self):
        name = self.name_of(self.rng.choice(LABELS))
        self.fleet.operator.block_class(name)
        self.blocked = {name}
        self.sync()
        for app in self.apps:
            app.act("learn", "relabel")
        self.sync()
        self.check()
        self.fleet.operator.unblock_class(name)
        self.blocked = set()
        return name

    def leave_and_return(self):
        app, withdraw = self.rng.choice(self.apps), self.rng.random() < 0.5
        shared = app.device.counts.shared
        left = app.device.leave(withdraw)
        assert (left.shared, left.withdrawn) == ((0, shared) if withdraw else (shared, 0))
        app.model.leave(withdraw)
        if app.model.labels():
            self.rng.choice([app.undo, app.unlearn])()
        address = self.fleet.wires[app.number].address
        self.fleet.restart_device(app.number, self.fleet.operator.invite(address))
        return app.number, withdraw

    def move_to(self, other):
        """Every device leaves for a plain fleet, which has nothing of this one's word."""
        expected = Counter()
        for app in self.apps:
            app.device.leave()
            app.model.leave(withdraw=False)
            for group in [] if app.model.is_masked else app.model.groups:
                if label := app.model.wanted(group):
                    expected[label] += len(group.photos)
            options = {"allow": ["floor", "fclpf-warm"], "helper": "", "extractor": None}
            self.fleet.restart_device(app.number, other.operator.invite(), **options).share()
        assert samples(other) == expected

    def restart(self):
        self.fleet.restart_aggregator()

    def restore(self):
        with losing_what_follows(self.fleet):
            for app in self.apps:
                app.act("learn", "undo", "relabel", "unlearn")
            self.sync()

    def upgrade(self):
        """Apps learn their images again, as the docs ask, while one more device pairs many."""
        file = self.fleet.folder / "new.onnx"
        file.write_bytes(tiny_extractor(80))
        other = self.fleet.add_device()
        self.fleet.upgrade(file)
        for app in self.apps:
            for label in app.model.labels():
                app.device.learn([photo.pixels for photo in app.whole_photos(label)], label)
        other.learn(*zip(*MANY, strict=True))
        self.sync()
        if self.fleet.helper is None:
            assert self.fleet[0].extractor().info.dim == 80

    # What must hold

    def check(self):
        expected, found = self.expected_samples(), self.samples()
        # In a masked fleet, pieces wait for a batch, and leave with any other of it.
        assert found <= expected if self.fleet.helper else found == expected
        for app in self.apps:
            model, device = app.model, app.device
            lost_images, lost_views = self.lost_with_batches(app)
            shared, held, local = model.places()
            assert places(device) == (shared - lost_images, held, local + lost_images), app.number
            progress = {
                label: (own.images, own.shared_views, own.held_views, own.needed, own.sharing)
                for label, own in device.progress(own_labels=True).items()
            }
            listed = {*model.labels(), *model.chosen}
            expected = {label: model.progress(label, lost_views[label]) for label in listed}
            assert progress == expected, app.number
            self.check_predictions(app, found)

    def lost_with_batches(self, app):
        """The images, and each label's views, that the aggregator has in withdrawn batches."""
        query = "SELECT id FROM pieces WHERE state = 'withdrawn' AND NOT dropped"
        with self.fleet.operator.database.snapshot() as db:
            lost = set(db.exec_driver_sql(query).scalars())
        query = "SELECT id, wanted, images, views FROM groups WHERE wanted IS NOT NULL"
        own = [row for row in stored(self.fleet.device_state(app.number), query) if row[0] in lost]
        views = Counter(label for _, label, _, count in own for _ in range(count))
        return sum(row[2] for row in own), views

    def check_predictions(self, app, in_fleet):
        known = set(app.device.classes).intersection(LABELS)
        own = set(map(self.name_of, app.model.never_shared())) - self.blocked
        assert not {*in_fleet, *own} - known, app.number
        private = {label for label, chosen in app.model.chosen.items() if chosen == "private"}
        assert known & self.blocked <= set(map(self.name_of, private)), app.number
        assert not known - {*in_fleet, *map(self.name_of, app.model.labels())}, app.number
        for thing in set(map(thing_of, known)):
            named = app.device.predict_all(images(thing, 5, seed=1), classes=known)
            assert sum(thing_of(best.label) == thing for best in named) >= 3, app.number


@pytest.mark.parametrize("privacy", ["floor", "masked"])
def test_any_sequence_of_calls_and_commands_keeps_the_promises(privacy, sequence, monkeypatch):
    monkeypatch.setattr("fcil_aggregator.store.snapshot.PIECE_VIEWS", 2 * FLOOR)  # One for a set.
    commands = ["merge", "merge", "split", "remove", "drop_and_accept", "restart", "restore"]
    commands += "drop_old_tasks", "block_and_unblock", "leave_and_return"
    # Classes of one thing would be disputed, and set aside.
    with Fleet(3, privacy=privacy, settings={"defence": False}, background=False) as fleet:
        run = Run(fleet, sequence)
        upgrade_at = run.rng.randrange(2 * ROUNDS)
        try:
            for number in range(ROUNDS):
                for _ in range(6):
                    run.rng.choice(run.apps).act(*CALLS)
                run.sync()
                run.check()
                command = "upgrade" if number == upgrade_at else run.rng.choice(commands)
                run.log.append(("operator", command, getattr(run, command)()))
                run.sync()
                run.check()
            file = fleet.folder / ("new.onnx" if fleet[0].head.dim == 80 else "tiny.onnx")
            with Fleet(0, extractor=file, settings={"defence": False}) as other:
                run.move_to(other)
        finally:
            print(*run.log, sep="\n")
