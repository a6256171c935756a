"""Every error that fcil raises on purpose. Each message names the cause and the remedy.

FcilError
├── InputError (also a ValueError)    an argument, file or setting cannot be used
│   ├── ImageError                    one image cannot be read
│   └── MethodError                   an installed method cannot be loaded, or has failed
├── ExtractorError                    the extractor is unreadable, wrong, or fails its probe
├── MissingExtraError                 an optional dependency is not installed
├── StateError                        a state folder is in use, too new, full or damaged
├── NoClassesError                    `predict` was called before any class was known
├── ProtocolError                     the other side sent something that is not allowed
└── SyncError                         the fleet could not be brought up to date; nothing is lost
    ├── SyncTimeoutError (also a TimeoutError)
    ├── RefusedError                  the aggregator said no
    └── BudgetError                   the device's byte budget is spent
"""


class FcilError(Exception):
    """The base of every error that fcil raises on purpose.

    Each error's message names the cause and the remedy.
    """


class InputError(FcilError, ValueError):
    """An argument, file or setting cannot be used. This is also a `ValueError`."""


class ImageError(InputError):
    """An image cannot be read or used.

    A device's `LearnError` and `ChangeError` are kinds of it. They mean that some images could not
    be learned, or corrected or unlearned. The rest were, and `.result.failed` has a message for
    each that was not.
    """


class MethodError(InputError):
    """An installed method cannot be loaded, or its `build` has failed."""


class ExtractorError(FcilError):
    """The extractor is unreadable, belongs to another fleet, or fails its probe.

    A device raises this when it has no extractor that works and that its fleet accepts. Such a
    device shares nothing.
    """


class MissingExtraError(FcilError):
    """An optional dependency is not installed. The message names the extra that has it."""

    def __init__(self, module: str, extra: str) -> None:
        super().__init__(
            f"{module} is not installed. Install fcil with the '{extra}' extra: "
            f'run pip install ".[{extra}]" in the fcil checkout.'
        )


class StateError(FcilError):
    """A state folder is in use, read-only, full, damaged or from a newer version of fcil."""


class NoClassesError(FcilError):
    """A prediction was asked for, as by `predict`, before any class was known."""


class ProtocolError(FcilError):
    """The other side of a link sent something that the protocol does not allow."""


class SyncError(FcilError):
    """The device could not get up to date with its fleet. Nothing that it has learned is lost.

    `SyncTimeoutError`, `RefusedError` and `BudgetError` are kinds of it.
    """


class SyncTimeoutError(SyncError, TimeoutError):
    """The time ran out before the device was up to date. Nothing is lost.

    This is also a `TimeoutError`.
    """


class RefusedError(SyncError):
    """The aggregator refused the device, or the device refused the aggregator. Nothing is lost."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        """The reason, as one of the protocol's refusal codes or one of the device's own.

        The device's own include "certificate", "proxy", "privacy" and "helper".
        """


class BudgetError(SyncError):
    """The device's byte budget cannot pay for the next transfer. Nothing is lost."""
