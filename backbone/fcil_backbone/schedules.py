"""How the learning rate and the images' size change over a task."""

from fcil_backbone.settings import Recipe, Training

# The shares of a task in which a trapezoid's rate rises, so that a random network does not
# diverge, and in which it falls, so that the noise of drawing devices dies down.
_RISING, _FALLING = 0.05, 0.7
_GROWING = 0.8
"""The share of a task that trains on shrunken images. The rest fits the network to its size."""
_SIZE_STEP = 8
"""The three strides of a ResNet halve a multiple of this with no remainder."""


def trapezoid(step: int, steps: int) -> float:
    """Return the share of the highest rate in a step, which counts from 0.

    The share rises, holds and falls.
    """
    return max(0, min((step + 1) / (_RISING * steps), 1, (steps - step) / (_FALLING * steps)))


def stepped(drops: tuple[float, ...], step: int, steps: int) -> float:
    """Return the share of the highest rate in a step. It falls tenfold at each share in `drops`."""
    return 0.1 ** sum(step >= drop * steps for drop in drops)


def round_rate(recipe: Recipe, round: int, rounds: int) -> float:
    """Return the learning rate in a round, which counts from 0. FCLPF's is the exponential one."""
    rounds = max(rounds, 1)
    if recipe.schedule == "trapezoid":
        return recipe.final_rate + (recipe.rate - recipe.final_rate) * trapezoid(round, rounds)
    return float(recipe.rate * (recipe.final_rate / recipe.rate) ** min(round / rounds, 1))


def image_size(settings: Training, step: int, steps: int) -> int:
    """Return the side of the images in a step. Each size below the full one gets an equal time.

    Early steps learn coarse shapes, which a small image shows for a fraction of the arithmetic.
    """
    first = max(1, round(settings.first_scale * settings.size / _SIZE_STEP)) * _SIZE_STEP
    smaller = range(first, settings.size, _SIZE_STEP) if settings.first_scale < 1 else ()
    growing = int(_GROWING * steps)
    return smaller[len(smaller) * step // growing] if smaller and step < growing else settings.size
