"""The device SDK: learn image classes with a fleet, and name images offline."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fcil_edge.async_device import AsyncDevice
    from fcil_edge.device import Device
    from fcil_edge.inference.extractor import Extractor
    from fcil_edge.predictor import Predictor
    from fcil_edge.sync.budget import Budget
    from fcil_edge.teaching.results import (
        Addition,
        Calibrated,
        Changed,
        ChangeError,
        Doubt,
        Learned,
        LearnError,
        Left,
        LeftOut,
        Progress,
        SharingSet,
        Synced,
        Withdrawal,
    )
    from fcil_edge.watching.steady import WatchEvent
    from fcil_learning.predicting.classifier import Prediction

from fcil_proto.errors import (
    BudgetError,
    ExtractorError,
    FcilError,
    ImageError,
    InputError,
    MissingExtraError,
    NoClassesError,
    RefusedError,
    StateError,
    SyncError,
    SyncTimeoutError,
)

__all__ = [
    "Addition",
    "AsyncDevice",
    "Budget",
    "BudgetError",
    "Calibrated",
    "ChangeError",
    "Changed",
    "Device",
    "Doubt",
    "Extractor",
    "ExtractorError",
    "FcilError",
    "ImageError",
    "InputError",
    "LearnError",
    "Learned",
    "Left",
    "LeftOut",
    "MissingExtraError",
    "NoClassesError",
    "Prediction",
    "Predictor",
    "Progress",
    "RefusedError",
    "SharingSet",
    "StateError",
    "SyncError",
    "SyncTimeoutError",
    "Synced",
    "WatchEvent",
    "Withdrawal",
]
# Loaded at first use, so that `fcil-edge --help` does not wait for numpy.
_MODULES = {
    "AsyncDevice": "fcil_edge.async_device",
    "Budget": "fcil_edge.sync.budget",
    "Device": "fcil_edge.device",
    "Extractor": "fcil_edge.inference.extractor",
    "Prediction": "fcil_learning.predicting.classifier",
    "Predictor": "fcil_edge.predictor",
    "WatchEvent": "fcil_edge.watching.steady",
} | dict.fromkeys(
    [
        *("Addition", "Calibrated", "ChangeError", "Changed", "Doubt", "LearnError", "Learned"),
        *("Left", "LeftOut", "Progress", "SharingSet", "Synced", "Withdrawal"),
    ],
    "fcil_edge.teaching.results",
)

logging.getLogger(__name__).addHandler(logging.NullHandler())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)
