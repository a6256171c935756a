"""Augmentation of whole batches, on the processor that holds them.

Images are float [N, 3, S, S] from 0 to 1, and each gets its own random draw. No shape depends
on a draw, so a GPU never has to wait for the host.
"""

import math

import torch
from torch import Generator, Tensor
from torch.nn import functional

from fcil_backbone.settings import Augmentation

IGNORED = -100
"""The label that `cross_entropy` passes over."""
_SHIFT_DIVISORS = {"shift": 16, "crop": 8, "crop-brightness": 8}
"""An image moves by up to its side divided by this."""


def augment(images: Tensor, kind: Augmentation, generator: Generator) -> Tensor:
    """Return the view of each image that the classifier trains on."""
    if kind == "none":
        return images
    if kind == "resized-crop":
        return _resized_crop(images, 0.08, generator)
    count, size = len(images), images.shape[-1]
    angle = _uniform(-1, 1, count, generator) * math.radians(20 if kind == "rotate" else 0)
    max_shift = size // _SHIFT_DIVISORS[kind] if kind in _SHIFT_DIVISORS else 0
    pixels = torch.randint(
        -max_shift, max_shift + 1, (2, count), generator=generator, device=images.device
    )
    x, y = pixels * (2 / size)
    cos, sin = angle.cos(), angle.sin()
    images = _warp(images, [cos, -sin, x, sin, cos, y], "zeros", generator)
    if kind == "crop-brightness":
        images = _blend(images, images.new_zeros(()), 63 / 255, generator)
    return images


def shrunk(pixels: Tensor, size: int) -> Tensor:
    """Return uint8 images [N, 3, S, S] as [N, 3, size, size]."""
    if size == pixels.shape[-1]:
        return pixels
    small = functional.interpolate(pixels.float(), size, mode="bilinear", antialias=True)
    return small.round().to(torch.uint8)


def key_view(images: Tensor, generator: Generator) -> Tensor:
    """Return the second, stronger view of FCS eq. 8.

    It is a close crop, with its colours changed or lost.
    """
    images = _resized_crop(images, 0.2, generator)
    colourless = _uniform(0, 1, len(images), generator).view(-1, 1, 1, 1) < 0.2
    images = torch.where(colourless, _grey(images), images)
    images = _blend(images, images.new_zeros(()), 0.4, generator)
    images = _blend(images, _grey(images).mean((2, 3), keepdim=True), 0.4, generator)
    images = _blend(images, _grey(images), 0.4, generator)
    return turn_hue(images, _uniform(-0.4, 0.4, len(images), generator))


def turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate colours about the grey axis. A third of a turn takes red to green."""
    angle = (2 * math.pi * turns).view(-1, 1, 1, 1)
    axis = images.mean(1, keepdim=True)
    across = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)
    return (axis + (images - axis) * angle.cos() + across * angle.sin()).clamp(0, 1)


def quarter_turns(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Apply FCS's label augmentation by rotation.

    The result is images [4N, 3, S, S], and 4 x label + turns [4N].
    """
    turned = torch.cat([images.rot90(turns, (2, 3)) for turns in range(4)])
    return turned, torch.cat([4 * labels + turns for turns in range(4)])


def mixed_pairs(images: Tensor, labels: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    """Apply FCS's label augmentation by mixing.

    The result is each image blended with another, and their pair [N].

    Classes a > b are pair a(a - 1)/2 + b. Two images of one class are IGNORED.
    """
    count, processor = len(images), images.device
    other = torch.randperm(count, generator=generator, device=processor)
    # The median of 39 uniform draws is Beta(20, 20), whose own sampler takes no generator.
    share = torch.rand(count, 39, generator=generator, device=processor).median(1).values
    share = share.where((share - 0.5).abs() <= 0.1, 0.5).view(-1, 1, 1, 1)
    high, low = labels.maximum(labels[other]), labels.minimum(labels[other])
    pairs = (high * (high - 1) // 2 + low).where(high != low, IGNORED)
    return images.lerp(images[other], share), pairs


def _uniform(low: float, high: float, count: int, generator: Generator) -> Tensor:
    return torch.empty(count, device=generator.device).uniform_(low, high, generator=generator)


def _warp(images: Tensor, affine: list[Tensor], padding: str, generator: Generator) -> Tensor:
    """Resample through each image's 2 x 3 map, given row by row, and mirror half of them."""
    maps = torch.stack(affine, 1).view(-1, 2, 3)
    maps[:, :, 0] *= torch.where(_uniform(0, 1, len(images), generator) < 0.5, -1, 1)[:, None]
    grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode=padding, align_corners=False)


def _resized_crop(images: Tensor, least_area: float, generator: Generator) -> Tensor:
    count = len(images)
    area = _uniform(least_area, 1, count, generator)
    aspect = _uniform(math.log(3 / 4), math.log(4 / 3), count, generator).exp()
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    x, y = (_uniform(-1, 1, count, generator) * (1 - side) for side in (width, height))
    zero = torch.zeros_like(area)
    return _warp(images, [width, zero, x, zero, height, y], "border", generator)


def _grey(images: Tensor) -> Tensor:
    red, green, blue = torch.split(images, 1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _blend(images: Tensor, base: Tensor, strength: float, generator: Generator) -> Tensor:
    """Scale each image's distance from `base` by up to `strength` either way."""
    factor = _uniform(1 - strength, 1 + strength, len(images), generator).view(-1, 1, 1, 1)
    return (base + factor * (images - base)).clamp(0, 1)
