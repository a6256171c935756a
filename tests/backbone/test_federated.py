import numpy as np
import pytest
import torch

from fcil_backbone.augment import shrunk
from fcil_backbone.federated import FleetNetwork, Trainer
from fcil_backbone.hardware import Hardware
from fcil_backbone.presets import FEDERATED_FCS, FEDERATED_PRESETS, QUICK_PRESET
from fcil_backbone.scoring import score
from fcil_backbone.settings import Recipe, write_recipe
from fcil_datasets.splits import Split
from fcil_proto.errors import InputError

SMALL = Recipe(width=8, size=8, batch=16, epochs=2, augmentation="none")
CLASSES = list("0123")


def one_round(trainer, recipe=SMALL, arrays=None, classes=CLASSES, seed=0):
    arrays = arrays or FleetNetwork.start(recipe, classes).network.arrays()
    return trainer.train(arrays, write_recipe(recipe, classes), round=0, rounds=1, seed=seed)


@pytest.mark.parametrize("changes", [{}, FEDERATED_FCS | {"mixes": 1, "epochs": 3}])
def test_averaged_rounds_learn(data, cpu, changes):
    recipe = SMALL.changed(**changes)
    halves = [Trainer(data.train.take(range(i, len(data.train), 2)), cpu) for i in range(2)]
    arrays = FleetNetwork.start(recipe, CLASSES).network.arrays()
    for seed in range(4):
        updates = [one_round(trainer, recipe, arrays, seed=seed) for trainer in halves]
        arrays = {name: np.mean([update[name] for update in updates], 0) for name in arrays}
    trained = FleetNetwork.from_arrays(arrays, write_recipe(recipe, CLASSES))
    # Chance is 25. Other arithmetic acts like another seed, and FCS's recipe gets 75 to 87 by seed.
    assert score(trained.network, data.test, [CLASSES], 8, cpu).accuracy > 60


def test_one_step_is_plain_sgd_at_the_rounds_rate(data, cpu):
    recipe = SMALL.changed(epochs=1, weight_decay=0.5)
    images, start = data.train.only(CLASSES).limited(3), FleetNetwork.start(recipe, CLASSES)
    strings = write_recipe(recipe, CLASSES)
    update = Trainer(images, cpu).train(start.network.arrays(), strings, round=1, rounds=2, seed=0)
    pixels, labels = cpu.load(images, CLASSES, 8)
    logits = start.network.head(start.network.extractor(pixels / 255))
    torch.nn.functional.cross_entropy(logits, labels).backward()
    for name, x in start.network.named_parameters():
        expected = x - 0.001**0.5 * (x.grad + 0.5 * x)  # Halfway from 0.1 to 0.01.
        np.testing.assert_allclose(update[name], expected.detach(), atol=1e-4)


def test_one_step_follows_the_quick_recipe(data, cpu):
    quick = FEDERATED_PRESETS[QUICK_PRESET].recipe
    recipe = quick.changed(width=8, size=16, epochs=1, augmentation="none", clip=0.1, head_boost=3)
    images, start = data.train.only(CLASSES[:2]).limited(7), FleetNetwork.start(recipe, CLASSES)
    strings = write_recipe(recipe, CLASSES)
    update = Trainer(images, cpu).train(start.network.arrays(), strings, round=2, rounds=9, seed=0)
    pixels, labels = cpu.load(images, CLASSES, 16)
    logits = start.network.head(start.network.extractor(shrunk(pixels, 8) / 255))
    torch.nn.functional.cross_entropy(logits + torch.tensor([8, 8, 1, 1]).log(), labels).backward()
    assert torch.nn.utils.clip_grad_norm_(start.network.parameters(), 0.1) > 0.1
    for name, x in start.network.named_parameters():
        rate = recipe.rate * (1 + recipe.momentum) * (3 if name.startswith("head") else 1)
        expected = x - rate * (x.grad + recipe.weight_decay * x)
        np.testing.assert_allclose(update[name], expected.detach(), atol=1e-5)


def test_a_round_depends_on_its_seed_alone_and_leaves_its_input(data, cpu):
    trainer, arrays = Trainer(data.train, cpu), FleetNetwork.start(SMALL, CLASSES).network.arrays()
    for array in arrays.values():
        array.flags.writeable = False
    first, again, other = (one_round(trainer, arrays=arrays, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first["head.weight"], other["head.weight"])
    assert {name: (x.shape, x.dtype) for name, x in first.items()} == {
        name: (x.shape, np.float32) for name, x in arrays.items()
    }


def test_fedprox_stays_nearer_the_start(data, cpu):
    start = FleetNetwork.start(SMALL, CLASSES).network.arrays()["head.weight"]
    free, held = (one_round(Trainer(data.train, cpu), SMALL.changed(proximal=mu)) for mu in (0, 5))
    assert (
        np.linalg.norm(held["head.weight"] - start)
        < np.linalg.norm(free["head.weight"] - start) / 2
    )


def test_a_device_needs_five_images_of_the_networks_classes(data, cpu):
    images = data.train.images[:6]
    few = Split(images, ["CAT", "cat", "dog", "dog", "eel", "eel"])
    enough = Split(images, ["CAT", "cat", "dog", "dog", "Dog", "eel"])
    assert one_round(Trainer(few, cpu), classes=["cat", "dog"]) is None
    assert one_round(Trainer(enough, cpu), classes=["cat", "dog"])
    assert one_round(Trainer(few, cpu, min_images=4), classes=["cat", "dog"])


def test_one_image_over_a_batch_does_not_break_batch_norm(data, cpu):
    assert one_round(Trainer(data.train.only(CLASSES).take(range(17)), cpu))


def test_a_diverged_update_is_not_sent(data, cpu, caplog):
    wild = SMALL.changed(rate=10, proximal=100)
    assert one_round(Trainer(data.train, cpu), wild) is None
    assert "diverged" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        {"head.bias": np.zeros(5, np.float32)},
        {"head.bias": np.zeros(4, np.float64)},
        {"head.bias": np.full(4, np.nan, np.float32)},
        {"extra": np.zeros(4, np.float32)},
    ],
)
def test_arrays_must_be_what_the_recipe_describes(data, cpu, change):
    arrays = FleetNetwork.start(SMALL, CLASSES).network.arrays() | change
    with pytest.raises(InputError, match=next(iter(change))):
        one_round(Trainer(data.train, cpu), arrays=arrays)


def test_a_recipe_cannot_ask_for_a_huge_network():
    recipe = write_recipe(Recipe(width=128, mixes=1), [str(n) for n in range(10_000)])  # 200 GB.
    with pytest.raises(InputError, match="not what its recipe describes"):
        FleetNetwork.from_arrays({}, recipe)


def test_a_grown_network_survives_its_file(tmp_path):
    first = FleetNetwork.start(SMALL, CLASSES)
    first.with_more_classes(["new"], SMALL.changed(batch=64), seed=1).write(tmp_path / "network")
    read = FleetNetwork.read(tmp_path / "network")
    assert (read.recipe, read.classes) == (SMALL.changed(batch=64), [*CLASSES, "new"])
    assert torch.equal(read.network.head.weight[:4], first.network.head.weight)
    torch.testing.assert_close(*(x.network.extractor.state_dict() for x in (read, first)))


@pytest.mark.parametrize(("name", "message"), [("tpu", "not a processor"), ("cuda:99", "no cuda")])
def test_a_missing_processor_is_an_error_and_no_fallback(name, message):
    with pytest.raises(InputError, match=message):
        Hardware.choose(name)


@pytest.mark.parametrize(
    "problem",
    ["The NVIDIA driver on your system is too old", "CUDA error: no kernel image is available"],
)
def test_a_gpu_that_does_not_work_is_not_chosen(problem, monkeypatch, caplog):
    def fail(*_, **__):
        raise RuntimeError(problem)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail)
    assert Hardware.choose() == Hardware.choose("cpu")
    assert problem in caplog.text
    with pytest.raises(InputError, match=problem):
        Hardware.choose("cuda")


@pytest.mark.parametrize("has_it", [False, True])
def test_a_cpu_trains_in_bfloat16_only_if_it_has_it(has_it, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_it)
    assert Hardware.choose("cpu").mixed == has_it
    assert not Hardware.choose("cpu", "float32").mixed
