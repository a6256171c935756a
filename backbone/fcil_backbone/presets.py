"""Experiments as settings: the papers' own, and quick ones by our recipe.

The number in a name is that of the later tasks.
"""

from typing import Any, NamedTuple

from fcil_backbone.settings import FcsTraining, Federation, Recipe, Study
from fcil_export.settings import DEFAULT_SIZE

PAPERS_PRESET = "cifar100-5"
QUICK_PRESET = "cifar100-5-quick"
TUNING_PRESET = "pretrained"
FEDPROX_MU = 0.01  # FCLPF does not give its value.

FCS_FIRST_STAGE: dict[str, Any] = {
    "optimizer": "adam",
    "rate": 1e-3,
    "weight_decay": 2e-4,
    "temperature": 0.1,
    "rotations": True,
    "mixes": 4,
    "contrast": 0.1,
}
FEDERATED_FCS = FCS_FIRST_STAGE | {"final_rate": 1e-4}

# Our recipe. docs/benchmarks/from-scratch.md gives the reason for each part, and its results.
QUICK_DESCENT: dict[str, Any] = {
    "optimizer": "sgd",
    "rate": 0.08,
    "momentum": 0.9,
    "nesterov": True,
    "weight_decay": 5e-4,
    "clip": 5.0,
}
_QUICK_NETWORK: dict[str, Any] = {
    "depth": 10,
    "width": 32,
    "first_scale": 0.5,
    "augmentation": "shift",
}
_QUICK_ROUNDS: dict[str, Any] = QUICK_DESCENT | {
    "schedule": "trapezoid",
    "final_rate": 1e-6,
    "balance": True,
    "weighted": True,
    "server_momentum": 0.6,
    "features": "halves",
}
# Label augmentation would take eight times the arithmetic.
_QUICK_FCS: dict[str, Any] = {
    "first_quick": True,
    "first_epochs": 30,
    "epochs": 4,
    "temperature": 1.0,
    "rotations": False,
    "mixes": 0,
}
_TUNING: dict[str, Any] = _QUICK_ROUNDS | {
    "stem": 7,
    "size": DEFAULT_SIZE,
    "augmentation": "shift",
    "epochs": 1,
    "rate": 0.003,
    "head_boost": 10.0,
    "features": "wide",
}


class FcsPreset(NamedTuple):
    study: Study
    training: FcsTraining


class FederatedPreset(NamedTuple):
    study: Study
    federation: Federation
    recipe: Recipe


def _fcs(scenario: str, **changes: Any) -> FcsPreset:
    paper: dict[str, Any] = FCS_FIRST_STAGE | {
        "epochs": 100,
        "batch": 64,
        "augmentation": "crop-brightness",
    }
    return FcsPreset(Study(scenario, order_seed=1993), FcsTraining(**paper | changes))


def _fclpf(scenario: str, devices: int, **changes: Any) -> FederatedPreset:
    return FederatedPreset(Study(scenario), Federation(devices=devices), Recipe(**changes))


def _quick(scenario: str, devices: int, **changes: Any) -> FederatedPreset:
    return _fclpf(scenario, devices, **_QUICK_NETWORK | _QUICK_ROUNDS | changes)


_QUICK_TINY: dict[str, Any] = {"size": 64, "stem": 4, "epochs": 2}
_IMAGENET: dict[str, Any] = {"size": 224, "stem": 7, "augmentation": "resized-crop"}

FCS_PRESETS = {
    "cifar100-5": _fcs("50+5x10"),
    "cifar100-10": _fcs("50+10x5"),
    "cifar100-20": _fcs("40+20x3", contrast=0.03),
    "tinyimagenet-5": _fcs("100+5x20", size=64, augmentation="flip"),
    "tinyimagenet-10": _fcs("100+10x10", size=64, augmentation="flip"),
    "tinyimagenet-20": _fcs("100+20x5", size=64, augmentation="flip", contrast=0.03),
    "imagenet-subset-10": _fcs(
        "50+10x5", **_IMAGENET, contrast=0.03, first_sgd=True, first_epochs=160, epochs=60
    ),
    "cifar100-5-quick": _fcs("50+5x10", **_QUICK_NETWORK | _QUICK_FCS),
    # At the paper's beta, the prototypes of so weak an extractor crowd the new classes out.
    "cifar100-reduced": _fcs(
        "10+2x5", stem=7, width=16, batch=32, mixes=1, first_epochs=24, epochs=6, prototypes=0.3
    ),
}

FEDERATED_PRESETS = {
    "cifar100-5": _fclpf("50+5x10", 50),
    "cifar100-10": _fclpf("50+10x5", 50),
    "cifar100-20": _fclpf("40+20x3", 50),
    "tinyimagenet-5": _fclpf("100+5x20", 100, size=64, augmentation="rotate"),
    "tinyimagenet-10": _fclpf("100+10x10", 100, size=64, augmentation="rotate"),
    "tinyimagenet-20": _fclpf("100+20x5", 100, size=64, augmentation="rotate"),
    "superimagenet-5": _fclpf("30+5x4", 100, **_IMAGENET),
    "superimagenet-10": _fclpf("30+10x2", 100, **_IMAGENET),
    "cifar100-5-quick": _quick("50+5x10", 50, epochs=4),
    "cifar100-10-quick": _quick("50+10x5", 50, epochs=4),
    "cifar100-20-quick": _quick("40+20x3", 50, epochs=2),
    "tinyimagenet-5-quick": _quick("100+5x20", 100, **_QUICK_TINY),
    "tinyimagenet-10-quick": _quick("100+10x10", 100, **_QUICK_TINY),
    "tinyimagenet-20-quick": _quick("100+20x5", 100, **_QUICK_TINY),
    TUNING_PRESET: FederatedPreset(Study("50+5x10"), Federation(rounds=80), Recipe(**_TUNING)),
    "cifar100-reduced": FederatedPreset(
        Study("50+5x10"),
        Federation(rounds=60, later_rounds=10),
        Recipe(stem=7, width=32, epochs=2),
    ),
}
