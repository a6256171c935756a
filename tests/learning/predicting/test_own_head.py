import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcil_learning.predicting.classifier import Classifier
from fcil_learning.predicting.own_head import OwnHead
from fcil_learning.predicting.taught import TaughtRows
from made_up_features import World, fleet_head, taught


def own(head, pages):
    return OwnHead.solve("sqrt-l2", head, lambda: pages).classifier


def labels(classifier, features):
    return [prediction.label for prediction in classifier.predict(features)]


def test_with_nothing_to_add_it_is_the_fleets_head():
    world = World()
    by_class = {name: world.draw(n, 50) for n, name in enumerate(world.names)}
    head = fleet_head(by_class)
    means = [taught(name, x, in_head=True) for name, x in by_class.items()]
    features, fleets = world.draw(0, 50), Classifier.of(head)
    assert np.array_equal(own(head, []).weights, head.weights)
    for mine, theirs in zip(
        own(head, means).predict(features), fleets.predict(features), strict=True
    ):
        assert (mine.label, mine.score) == (theirs.label, pytest.approx(theirs.score, abs=1e-3))
    assert own(None, []).names == []


@pytest.mark.parametrize("shared", [0, 10])
def test_alone_or_offline_it_is_as_good_as_the_same_images_synced(shared):
    world = World(dim=1400, separation=0.08)
    by_class = {name: world.draw(n, 150) for n, name in enumerate(world.names)}
    head = fleet_head({name: x[:shared] for name, x in by_class.items()}) if shared else None
    offline = own(head, [taught(name, x[shared:]) for name, x in by_class.items()])
    assert world.recalls(offline).mean() > world.recalls(fleet_head(by_class)).mean() - 3


@pytest.mark.parametrize(("views", "least"), [(1, 20), (4, 60), (30, 90)])
def test_new_classes_are_learned_beside_the_fleets(views, least):
    world = World(24, separation=0.3)
    head = world.head([100] * 20)
    recalls = world.recalls(
        own(head, [taught(str(n), world.draw(n, views)) for n in range(20, 24)])
    )
    assert recalls[20:].mean() > least
    assert recalls[:20].mean() > world.recalls(head).mean() - 5


def test_a_site_that_looks_different_is_adapted_to():
    world = World()
    head, tint = world.head([200] * 6), np.exp(1.2 * world.rng.normal(size=world.dim)).astype("f4")
    offset = 3 * world.draw(0, 200).mean(axis=0) - 3 * world.draw(1, 200).mean(axis=0)

    def at_site(features):
        return np.maximum(features + 0.3 * offset, 0) * tint

    adapted = own(head, [taught(world.names[n], at_site(world.draw(n, 5))) for n in range(6)])
    before, after = (world.recalls(each, change=at_site).mean() for each in (head, adapted))
    assert after > before + 5


@pytest.mark.parametrize(("others", "first"), [(0, "held"), (4, "held"), (0, "shared")])
def test_a_fixed_cameras_classes_are_told_apart_under_changing_light(others, first):
    """The first class may be open, so that only its frames' mean is left."""
    world = World()
    scene, light = world.draw(5, 1), world.rng.normal(size=world.dim)
    changes = {name: 0.05 * world.rng.normal(size=world.dim) for name in ("ajar", "open", "shut")}

    def frames(name, count):
        lit = scene * np.exp(changes[name] + world.rng.uniform(-0.5, 0.5, (count, 1)) * light)
        return world.frames(lit, count, 0.02)

    in_fleet = {world.names[n]: world.draw(n, 50) for n in range(others)}
    pages = [taught(name, frames(name, 20), views=1) for name in changes]
    head = fleet_head(in_fleet) if in_fleet else None
    if first == "shared":
        mean = pages[0].total().mean
        pages[0] = TaughtRows(
            "ajar", mean[None], np.ones(1, "f4"), np.full(1, 20, "f4"), in_head=True
        )
        head = fleet_head(in_fleet | {"ajar": np.square(mean)[None]})
    classifier = own(head, pages)
    tested = [(name, p) for name in changes for p in classifier.predict(frames(name, 40))]
    # Group means hide how the light varies.
    assert np.mean([p.label == name for name, p in tested]) > (0.8 if first == "shared" else 0.95)
    assert np.mean([p.unknown for _, p in tested]) < 0.1


def test_a_few_held_views_do_not_make_a_fleets_only_class_unknown():
    world = World()
    classifier = own(world.head([100]), [taught("00", world.draw(0, 3))])
    assert np.mean([p.unknown for p in classifier.predict(world.draw(0, 100))]) < 0.1


def test_an_image_that_the_head_got_wrong_is_named_as_taught_at_once_and_at_little_cost():
    world = World()
    before = OwnHead.solve("sqrt-l2", world.head([200] * 6), list)
    odd = world.draw(1, 1)
    after = before.plus([taught("00", odd)])
    assert labels(before.classifier, odd) + labels(after.classifier, odd) == ["01", "00"]
    assert world.recalls(after.classifier).mean() > world.recalls(before.classifier).mean() - 3


def test_solving_is_asked_for_ever_more_seldom():
    world, pages, solutions = World(), [], 0
    head = OwnHead.solve("sqrt-l2", None, lambda: pages)
    for count in range(200):
        pages.append(taught(world.names[count % 3], world.draw(count % 3, 1)))
        head = head.plus(pages[-1:])
        if head.needs_solving:
            head, solutions = OwnHead.solve("sqrt-l2", None, lambda: pages), solutions + 1
    assert 5 < solutions < 25
    assert world.recalls(head.classifier).mean() > world.recalls(own(None, pages)).mean() - 3


def test_memory_does_not_grow_with_what_was_taught():
    def peak(pages):
        world = World(dim=200)
        tracemalloc.start()
        own(None, (taught(world.names[n % 6], world.draw(n % 6, 200)) for n in range(pages)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(120) < 1.2 * peak(12)


PAGES = st.lists(
    st.tuples(st.integers(0, 3), st.integers(1, 12), st.sampled_from([None, 0, 1]), st.booleans()),
    max_size=5,
)


@given(
    st.lists(st.sampled_from([1, 5, 40]), max_size=3),
    st.sampled_from([("sqrt-l2", "fclpf-warm"), ("none", "prototypes"), ("none", "fclpf")]),
    st.sampled_from([(0, 1), (-1, 1000), (0, 0)]),
    st.tuples(PAGES, PAGES),
)
def test_any_mix_of_rows_gives_a_sound_head_of_every_class(counts, method, values, steps):
    """With signed, unscaled and all-zero features too."""
    world, (kind, name), (shift, scale) = World(4, dim=24), method, values

    def draw(label, count):
        return (world.draw(label, count) + shift) * scale

    by_class = {world.names[n]: draw(n, count) for n, count in enumerate(counts)}
    solved, added = (
        [
            taught(world.names[n], draw(n, count), views=views, kind=kind, in_head=in_head)
            for n, count, views, in_head in step
        ]
        for step in steps
    )
    head = fleet_head(by_class, kind, name) if counts else None
    own_head = OwnHead.solve(kind, head, lambda: solved).plus(added)
    if own_head.needs_solving:
        own_head = OwnHead.solve(kind, head, lambda: solved + added)
    classifier = own_head.classifier
    assert sorted(classifier.names) == sorted({*by_class, *(page.name for page in solved + added)})
    if classifier.names:
        for prediction in classifier.predict(draw(0, 3)):
            assert 0 < prediction.score <= 1
            assert np.isfinite(prediction.novelty)
