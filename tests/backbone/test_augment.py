import colorsys
from itertools import combinations
from typing import get_args

import pytest
import torch
from torch.nn import functional

from fcil_backbone import augment
from fcil_backbone.settings import Augmentation


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def copies(generator):
    return torch.rand(1, 3, 16, 16, generator=generator).repeat(64, 1, 1, 1)


@pytest.mark.parametrize("kind", [*get_args(Augmentation), "key"])
def test_views_are_images_drawn_one_by_one_from_the_seed(copies, kind):
    def view():
        generator = torch.Generator().manual_seed(1)
        if kind == "key":
            return augment.key_view(copies, generator)
        return augment.augment(copies, kind, generator)

    views = view()
    assert torch.equal(views, view())
    assert views.shape == copies.shape
    assert 0 <= views.min() <= views.max() <= 1
    distinct = len(views.flatten(1).unique(dim=0))
    few = {"none": 1, "flip": 2, "shift": 2 * 3 * 3}
    assert distinct == few[kind] if kind in few else distinct > 25


def test_a_crop_is_a_whole_pixel_shift_over_black(copies, generator):
    padded = functional.pad(copies[0], [2] * 4)
    windows = [padded[:, y : y + 16, x : x + 16] for y in range(5) for x in range(5)]
    windows += [window.flip(2) for window in windows]
    for view in augment.augment(copies, "crop", generator):
        assert any(torch.allclose(view, window, atol=1e-5) for window in windows)


def test_a_resized_crop_stays_inside_the_image(generator):
    ramp = torch.linspace(0, 1, 32).expand(200, 3, 32, 32)
    rows = augment.augment(ramp, "resized-crop", generator)[:, 0, 0]
    assert rows.diff().abs().min() > 0
    spans = rows.amax(1) - rows.amin(1)
    assert 0.2 < spans.min() < 0.4
    assert spans.max() > 0.95


@pytest.mark.parametrize("turn", [0, 1 / 3, -1 / 3])
def test_hue_turns_as_in_hsv(turn):
    colour = (0.8, 0.3, 0.1)
    hue, saturation, value = colorsys.rgb_to_hsv(*colour)
    turned = augment.turn_hue(torch.tensor(colour).view(1, 3, 1, 1), torch.tensor([turn]))
    expected = colorsys.hsv_to_rgb((hue + turn) % 1, saturation, value)
    assert turned.flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_each_quarter_turn_has_its_own_label():
    images, labels = augment.quarter_turns(torch.tensor([[[[1, 2], [3, 4]]]]), torch.tensor([5]))
    assert labels.tolist() == [20, 21, 22, 23]
    assert images.flatten(1).tolist() == [[1, 2, 3, 4], [2, 4, 1, 3], [4, 3, 2, 1], [3, 1, 4, 2]]


def test_each_pair_of_classes_has_its_own_label(generator):
    labels = torch.arange(4).repeat(100)
    blends, pairs = augment.mixed_pairs(torch.eye(4)[labels].view(-1, 4, 1, 1), labels, generator)
    named = dict(enumerate(sorted(combinations(range(4), 2), key=lambda pair: pair[::-1])))
    assert set(pairs.tolist()) == {*named, augment.IGNORED}
    for blend, pair in zip(blends.flatten(1), pairs.tolist(), strict=True):
        if pair == augment.IGNORED:
            assert blend.max() == 1
        else:
            assert tuple(blend.nonzero().flatten().tolist()) == named[pair]
            assert blend.max() <= 0.6001
