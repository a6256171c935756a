"""A scripted aggregator sends any valid messages, in any order, to a real device's session."""

import contextlib
import random
from dataclasses import dataclass

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from device_support import stored
from fcil_edge import Device, Extractor, FcilError, NoClassesError
from fcil_edge.storage.records import Use
from fcil_edge.storage.vectors import Owner
from fcil_edge.sync import events
from fcil_edge.sync.session import ClientSession, Preferences
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto import messages as m
from fcil_proto.arrays import Array
from fcil_proto.codec import kind_of
from fcil_proto.head import class_entry, digest, transform
from fcil_proto.joincode import JoinCode
from fcil_proto.masking.codes import DeviceCode
from fcil_proto.masking.pieces import UNITS, read_label
from fcil_proto.masking.seals import mask_of, open_seal

DIM, FLOOR, STEPS = 256, 5, 1500
BLENDED = ["cat", "dog", "owl"]
NAMES = [*BLENDED, "poster", "diary", "other"]
HELPER_KEY = X25519PrivateKey.from_private_bytes(bytes(range(32)))
HELPER = HELPER_KEY.public_key().public_bytes_raw()
LABELS = "SELECT hash, class, subject FROM images JOIN parts ON parts.id = part"
HELD = (
    f"SELECT id, space, vector FROM parts JOIN vectors ON kind = {Owner.PART:d} AND owner = id "
    f"WHERE group_number IS NULL AND use != {Use.GONE:d}"
)


@pytest.fixture(scope="module")
def extractors():
    return [Extractor(tiny_extractor(DIM, seed)) for seed in (0, 1)]


class Script:
    """It answers as an aggregator might, with contents at random, and often speaks unasked."""

    def __init__(self, rng, spaces, is_masked):
        self.rng, self.spaces, self.is_masked = rng, spaces, is_masked
        self.values = np.random.default_rng(rng.getrandbits(32))
        self.groups, self.plan = [bytes(8)], None

    def some(self, items):
        items = list(items)
        return tuple(self.rng.sample(items, self.rng.choice([0, 0, 0, 1, len(items)])))

    def new_plan(self):
        rng = self.rng
        spaces = self.spaces if rng.random() < 0.8 else self.spaces[::-1]
        first, second = (m.ExtractorFile("0" * 64, 1, space, DIM) for space in spaces)
        is_masked = self.is_masked != (rng.random() < 0.03)
        self.plan = m.Plan(
            method="fclpf-warm",
            transform="none" if self.plan and rng.random() < 0.03 else "sqrt-l2",
            groups=rng.choice([1, 4, 1000]),
            bits=32,
            rounds=rng.random() < 0.5,
            heartbeat=30,
            extractor=first,
            upgrade=rng.choice([None, second]),
            spaces=tuple(spaces[: rng.choice([1, 2])]),
            masking=m.Masking(HELPER, rng.choice([1, 5, 50])) if is_masked else None,
        )
        return self.plan

    def notice(self):
        rng = self.rng
        return m.Notice(
            rng.randrange(9), rng.randrange(9), rng.randrange(9), rng.choice(["", "pin"])
        )

    def array(self, *shape):
        return Array.of((self.values.random(shape) * self.rng.choice([0, 1])).astype("f4"))

    def model(self):
        names = self.rng.sample(NAMES, 3)
        classes = tuple(class_entry(n, name, 5, self.array(DIM)) for n, name in enumerate(names))
        weights = m.Weights(self.array(3, DIM))
        content = classes, digest(weights), weights, self.array(3), 1.0, 1.0
        tag, tasks = self.rng.randrange(1, 9), self.rng.randrange(9)
        return m.Model(self.plan.spaces[0], "sqrt-l2", *content, tag, tasks)

    def standing(self):
        rng, reasons = self.rng, ["removed", "dropped", "disputed", "unfilled", "refused"]
        aliases = {rng.choice(NAMES): rng.choice(NAMES) for _ in range(rng.randrange(4))}
        left_out = (m.LeftOutGroups(rng.choice(reasons), self.some(self.groups)),)
        pooled = tuple(m.Pooled(piece, rng.randrange(3), 20) for piece in self.some(self.groups))
        return m.Standing(rng.randrange(9), aliases, left_out, pooled)

    def reply(self, asked):
        rng = self.rng
        if isinstance(asked, m.Hello):
            return m.Welcome(bytes(32), self.new_plan(), self.notice(), gap=rng.random() < 0.3)
        if rng.random() < 0.08:
            return m.Refusal(rng.choice(["gap", "cloned", "limit", "retry", "basis"]), "")
        match asked:
            case m.Claim():
                return m.Claimed(self.some(asked.claims) if rng.random() < 0.2 else ())
            case m.Contribute() | m.Pool() | m.Amend():
                self.groups += getattr(asked, "group_ids", [])
                no_room, lacking = self.some(range(3)), self.some(range(3))
                return m.Ack(rng.randrange(9), rng.randbytes(8), no_room, "", lacking)
            case m.Check():
                return m.Missing(self.some([*asked.ids, bytes(16)]), b"x", rng.randrange(9))
            case m.Review():
                return self.standing()
            case m.Pull():
                return self.model()
            case m.Translate():
                return m.Translation(self.plan.spaces[0], self.array(DIM, DIM), self.array(DIM))
        return m.Status()

    def unasked(self):
        makers = [self.notice] * 12 + [self.new_plan] * 3
        makers += [self.standing, lambda: m.Train(1, self.model(), {})]
        return self.rng.choice(makers)()


@dataclass
class TaughtRow:
    features: list
    """In each space."""
    view: object
    label: str
    is_private: bool


class App:
    """It teaches rows at random. They are independent, so any mean shows which rows it is of."""

    def __init__(self, device, rng, spaces):
        self.device, self.rng, self.spaces = device, rng, spaces
        self.values, self.rows = np.random.default_rng(rng.getrandbits(32)), []
        device.set_sharing("diary", "private")
        device.set_sharing("poster", "open")

    def teach(self):
        rng, device = self.rng, self.device
        label, private = rng.choice([*BLENDED, *BLENDED, "poster", "diary"]), rng.random() < 0.15
        subject = rng.choice([None, None, "Rex", "Tom"])
        both = self.values.gamma(0.5, size=(2, rng.choice([1, 1, 2, 6]), DIM)).astype("f4")
        now = self.spaces.index(device.extractor().info.space)
        options = {"paired": both[1 - now], "subject": subject, "private": private}
        device.learn_features(both[now], label, **options)
        for features in both.swapaxes(0, 1):
            view = (label, subject) if subject and label in BLENDED else len(self.rows)
            self.rows.append(TaughtRow(features, view, label, private or label == "diary"))

    def rows_in(self, vector, space):
        """The share of each row in a vector, which must be of nothing else."""
        index = self.spaces.index(space)
        basis = transform(np.array([row.features[index] for row in self.rows]), "sqrt-l2")
        shares = np.linalg.lstsq(basis.T.astype(float), vector.astype(float), rcond=None)[0]
        assert shares @ basis == pytest.approx(vector, abs=3e-4)
        return {number: share for number, share in enumerate(shares) if abs(share) > 1.5e-3}


class Audit:
    """Checks all that the device sends."""

    def __init__(self, app, is_masked):
        self.app, self.is_masked = app, is_masked
        self.rows_of_group, self.group_of_view = {}, {}

    def check(self, message):
        if not self.is_masked:  # A piece is sealed with the fleet's own name for its class.
            assert "diary" not in repr(getattr(message, "classes", getattr(message, "changes", "")))
        assert not isinstance(message, m.Contribute if self.is_masked else m.Pool)
        assert not getattr(message, "guessed", None)
        assert not getattr(message, "arrays", None)
        for group, vector, space in self.vectors_in(message):
            self.check_mean(group, self.app.rows_in(vector, space))

    def vectors_in(self, message):
        if isinstance(message, m.Contribute):
            for item in message.classes:
                for means, space in (
                    (item.means, message.space),
                    (item.paired, message.paired_space),
                ):
                    rows = means.values() if means else []
                    yield from ((i, row, space) for i, row in zip(item.ids, rows, strict=False))
        for change in getattr(message, "changes", ()):
            if change.paired:
                yield change.group, change.paired.values(), message.paired_space
        for piece in getattr(message, "pieces", ()) if isinstance(message, m.Pool) else ():
            label, seed = read_label(piece.seal.label), open_seal(piece.seal, HELPER_KEY).seed
            layout = label.layout
            assert label.floor == FLOOR
            total = layout.read(piece.masked) - mask_of(seed, layout)
            means = (total / UNITS[layout.word_bytes] / label.views).reshape(-1, DIM)
            for mean, space in zip(means, (layout.space, layout.paired_space), strict=False):
                yield piece.id, mean, space

    def check_mean(self, group, shares):
        rows = [self.app.rows[number] for number in shares]
        assert not any(row.is_private for row in rows)
        (label,) = {row.label for row in rows}
        by_view = dict.fromkeys((row.view for row in rows), 0)
        for row, share in zip(rows, shares.values(), strict=True):
            by_view[row.view] += share
        if label in BLENDED:
            assert len(by_view) >= (1 if self.is_masked else FLOOR)
            assert list(by_view.values()) == pytest.approx([1 / len(by_view)] * len(by_view), 0.02)
        assert self.rows_of_group.setdefault(group, set(shares)) == set(shares)
        assert {self.group_of_view.setdefault(view, group) for view in by_view} == {group}


def record_of(state):
    return set(stored(state, LABELS)), {row[:2]: row[2] for row in stored(state, HELD)}


@pytest.mark.parametrize("is_masked", [False, True])
def test_whatever_it_sends_the_record_and_the_floor_hold(state, extractors, is_masked, sequence):
    rng, spaces = random.Random(sequence), [extractor.info.space for extractor in extractors]
    options = {"extractor": extractors, "background": False, "rounds": False}
    join = JoinCode("ws://127.0.0.1:1", bytes(16), method="fclpf-warm", is_masked=is_masked).text()
    helper = DeviceCode(HELPER, bytes(32)).text() if is_masked else ""
    with Device(state, join, helper=helper, **options) as device:
        script, app = Script(rng, spaces, is_masked), App(device, rng, spaces)
        audit, session, asked, kinds = Audit(app, is_masked), None, None, set()
        labels, held = record_of(state)
        for now in range(STEPS):
            if rng.random() < 0.04 and len(app.rows) < DIM // 2:
                app.teach()
                labels, held = record_of(state)
            try:
                if session is None:
                    session = ClientSession(device._worker._member, Preferences(), b"", bytes(48))
                    actions = session.start()
                elif asked and (isinstance(asked, m.Hello) or rng.random() < 0.9):
                    actions, asked = session.handle(events.Received(script.reply(asked)), now), None
                elif rng.random() < 0.5:
                    actions = session.handle(events.Received(script.unasked()), now)
                else:
                    request = events.SyncRequest(events.Goal.SYNC)
                    actions = session.handle(events.Requested(request), now)
            except FcilError:
                session, actions = None, []
            for action in actions:
                if isinstance(action, events.AnswerRound):
                    audit.check(device._rounds.answer(action))
                elif isinstance(action, events.SendRequest):
                    audit.check(asked := action.message)
                    kinds.add(kind_of(asked))
            if now % 10 == 0:
                labels_now, held_now = record_of(state)
                assert labels_now == labels
                assert held_now.items() <= held.items()
                with contextlib.suppress(NoClassesError):
                    device.predict_features(np.ones(DIM))
        assert sum(own.images for own in device.progress().values()) == len(app.rows)
    assert len(audit.rows_of_group) >= 5
    assert kinds >= {"amend", "check", "review", "pull"}
