"""One task's whole-network rounds, on a real aggregator and real devices in this process."""

import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fcil_aggregator.admin.network_training import train_network
from fcil_backbone.federated import FleetNetwork, Trainer, rounds_done
from fcil_backbone.hardware import Hardware
from fcil_datasets.splits import Split
from fcil_fleet.testing.fleet import Fleet
from fcil_proto.errors import InputError
from fcil_proto.files import raise_descriptor_limit, write_atomically

# One device trains at a time, so none of the aggregator's patience may run out.
_PATIENT = {"heartbeat": 3600, "network_deadline": 1e6}


@dataclass
class _SharedRound:
    """What the devices of the current round have in common."""

    devices: int
    sat_out: int = 0
    failure: Exception | None = None
    processor: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class _SimulatedTrainer:
    """A trainer that takes its turn on the one processor, and ends a round that cannot succeed.

    Left alone, the aggregator would wait for other devices to come.
    """

    trainer: Trainer
    current: _SharedRound

    def train(
        self, arrays: dict[str, np.ndarray], recipe: Mapping[str, str], **when: int
    ) -> dict[str, np.ndarray] | None:
        current = self.current
        with current.processor:
            try:
                if trained := self.trainer.train(arrays, recipe, **when):
                    return trained
                current.sat_out += 1
                if current.sat_out >= current.devices:
                    raise InputError(
                        "No device could train: each diverged or has under two images. "
                        "Lower --rate or --devices, and give another --out."
                    )
            except Exception as error:
                current.failure = current.failure or error
                return arrays  # Any answer ends the round, whose result is then dropped.
            return None


def train_task(
    start: FleetNetwork,
    shares: Sequence[Split],
    hardware: Hardware,
    checkpoint: Path,
    *,
    rounds: int,
    fraction: float,
    seed: int,
    progress: Callable[[int], None],
) -> FleetNetwork:
    """Train on a device for each of `shares`, going on from `checkpoint` if that exists."""
    if checkpoint.exists() and rounds_done(checkpoint) >= rounds:
        return FleetNetwork.read(checkpoint)
    current = _SharedRound(len(shares))
    # As in the paper, no device has too few images to take part.
    trainers = [_SimulatedTrainer(Trainer(own, hardware, min_images=1), current) for own in shares]
    raise_descriptor_limit()
    with Fleet(len(shares), extractor=None, trainers=trainers, settings=_PATIENT) as fleet:
        first, latest = fleet.folder / "start.safetensors", fleet.folder / checkpoint.name
        if checkpoint.exists():
            shutil.copyfile(checkpoint, first)
            shutil.copyfile(checkpoint, latest)
        else:
            start.write(first)

        def keep(done: int) -> None:
            if current.failure:
                raise current.failure
            current.sat_out = 0
            write_atomically(checkpoint, latest.read_bytes())
            progress(done)

        train_network(
            fleet.state, first, latest, rounds=rounds, fraction=fraction, seed=seed, progress=keep
        )
    return FleetNetwork.read(checkpoint)
