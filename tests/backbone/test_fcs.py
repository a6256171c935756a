import pathlib

import pytest
import torch

from fcil_backbone import losses
from fcil_backbone.fcs import FcsRun, TaskTrainer
from fcil_backbone.hardware import Hardware
from fcil_backbone.presets import FCS_PRESETS
from fcil_backbone.runs import locked_run_folder
from fcil_backbone.settings import Study
from fcil_proto.errors import InputError, StateError

SMALL = (
    FCS_PRESETS["cifar100-5"]
    .training.changed(
        width=8, size=8, batch=16, rate=3e-3, augmentation="none", mixes=1, first_epochs=8, epochs=8
    )
    .changed(prototypes=0.3)
)
STUDY = Study("4+1x2")


def quiet(*_):
    pass


@pytest.fixture(scope="module")
def finished(data, cpu, tmp_path_factory):
    run = FcsRun(data, STUDY, SMALL, cpu, tmp_path_factory.mktemp("run"))
    return run, run.train(quiet)


@pytest.fixture
def rerun(data, cpu, tmp_path):
    def train(report=quiet, first_task_from=None, **changes):
        run = FcsRun(data, STUDY, SMALL.changed(**changes), cpu, tmp_path)
        return run.train(report, first_task_from)

    return train


def assert_same(first, second):
    assert first.scores == second.scores
    assert torch.equal(first.network.weights(), second.network.weights())
    assert torch.equal(first.group_means.means, second.group_means.means)


def test_it_keeps_old_classes_that_fine_tuning_loses(finished, rerun):
    run, learned = finished
    tuned = rerun(first_task_from=run.folder, distillation=0, prototypes=0, calibration=0)
    assert learned.scores[0].accuracy > 70  # Chance is 25.
    assert learned.scores[1].by_task[0] > tuned.scores[1].by_task[0] + 25
    assert learned.scores[1].by_task[1] > 30


def test_an_interrupted_run_ends_exactly_as_a_whole_one(finished, rerun):
    steps = []

    def interrupt(what, done, total):
        steps.append((what, done))
        if steps[-1] in (("Task 0", 35), ("Task 1", 12)) and steps.count(steps[-1]) == 1:
            raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            rerun(interrupt)
    assert_same(rerun(interrupt), finished[1])
    assert len(steps) == 80 + 40 + 5 + 2  # Only the two broken epochs' steps are repeated.


def test_a_quick_first_task_learns_on_growing_images_with_no_key_views(
    data, cpu, tmp_path, monkeypatch
):
    sizes, terms = [], TaskTrainer.terms

    def watched(trainer, pixels, *rest):
        found = terms(trainer, pixels, *rest)
        sizes.append((pixels.shape[-1], bool(found.contrast)))
        return found

    monkeypatch.setattr(TaskTrainer, "terms", watched)
    quick = FCS_PRESETS["cifar100-5-quick"].training.changed(
        width=8, size=16, batch=16, augmentation="none", first_epochs=6, epochs=1
    )
    learned = FcsRun(data, STUDY, quick, cpu, tmp_path).train(quiet)
    assert sizes == [(8, False)] * 40 + [(16, False)] * 20 + [(16, True)] * 5
    assert learned.scores[0].accuracy > 70  # Chance is 25.


def test_a_reused_first_task_changes_nothing(finished, rerun):
    tasks = set()
    assert_same(rerun(lambda what, *_: tasks.add(what), finished[0].folder), finished[1])
    assert tasks == {"Task 1"}


def test_a_first_task_that_would_differ_is_not_reused(finished, rerun):
    with pytest.raises(InputError, match=r"contrast \(0.1, not 0.0\)"):
        rerun(first_task_from=finished[0].folder, contrast=0)


def test_a_folder_serves_one_run(finished, data, cpu):
    run, _ = finished
    with pytest.raises(InputError, match=r"differs in rate .* another --out"):
        FcsRun(data, STUDY, SMALL.changed(rate=0.5), cpu, run.folder).train(quiet)
    with pytest.raises(InputError, match="differs in images"):
        FcsRun(data.limited(9), STUDY, SMALL, cpu, run.folder).train(quiet)
    with (
        locked_run_folder(run.folder, run.description()),
        pytest.raises(StateError, match="Another run"),
    ):
        run.train(quiet)


def test_a_checkpoint_that_is_not_plain_tensors_is_refused(rerun, tmp_path):
    path = tmp_path / "checkpoint.pt"
    torch.save({"format": 1, "learned": None, "midway": pathlib.PurePosixPath("x")}, path)
    for content in path.read_bytes(), path.read_bytes()[:200], b"":
        path.write_bytes(content)
        with pytest.raises(StateError, match="Remove it"):
            rerun()


def test_a_class_too_small_for_a_group_is_named(data, cpu, tmp_path):
    with pytest.raises(InputError, match="5 training images and '0' has 4"):
        FcsRun(data.limited(4), STUDY, SMALL, cpu, tmp_path)


@pytest.fixture
def third_task(finished, data, cpu):
    """A trainer for one more task, and the terms of its first batch."""

    def terms(hardware=cpu, **changes):
        trainer = TaskTrainer(SMALL.changed(**changes), hardware, finished[1], new=2, seed=0)
        batch = hardware.load(data.train.only("67").limited(8), data.classes, 8)
        return trainer, trainer.terms(*batch, hardware.generator(0))

    return terms


@pytest.mark.parametrize(
    "switch",
    [
        {"distillation": 0},
        {"prototypes": 0},
        {"prototype_noise": False},
        {"calibration": 0},
        {"contrast": 0},
        {"prototype_negatives": False},
        {"mixes": 0},
    ],
    ids=str,
)
def test_each_switch_changes_the_loss(third_task, switch):
    (_, full), (trainer, reduced) = third_task(), third_task(**switch)
    assert losses.total(reduced, trainer.settings) != losses.total(full, SMALL)


def test_only_equation_6_trains_the_calibration_and_nothing_the_old_network(third_task, finished):
    kept = {name: x.clone() for name, x in finished[1].network.state_dict().items()}
    trainer, terms = third_task()
    weight = trainer.calibration[0].weight
    reached = [
        name
        for name, term in terms._asdict().items()
        if torch.autograd.grad(term, weight, retain_graph=True, allow_unused=True)[0] is not None
    ]
    assert reached == ["calibration"]
    torch.testing.assert_close(finished[1].network.state_dict(), kept)


def test_key_views_leave_batch_norm_statistics_alone(third_task):
    first, second = (third_task(contrast=weight)[0].network.state_dict() for weight in (0, 0.1))
    torch.testing.assert_close(first, second)


def test_mixed_precision_keeps_the_losses_in_float32(third_task):
    exact, mixed = third_task()[1], third_task(Hardware.choose("cpu", "bfloat16"))[1]
    assert not torch.equal(mixed.classification, exact.classification)
    torch.testing.assert_close(mixed, exact, rtol=0.1, atol=0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_learns_and_resumes_on_cuda(data, tmp_path):
    run = FcsRun(data, STUDY, SMALL, Hardware.choose("cuda"), tmp_path)
    learned = run.train(quiet)
    assert learned.scores[0].accuracy > 70
    assert_same(run.train(quiet), learned)
