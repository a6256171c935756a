"""What makes a fleet a masked one: its helper and, with an ε, its public images."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.settings import Settings
from fcil_aggregator.store import access, fleet
from fcil_learning.masking.whitening import MOST_IMAGES, PublicImages, digest_of
from fcil_learning.methods.registry import MASKED_METHOD, method_named
from fcil_proto import limits
from fcil_proto.arrays import Floats
from fcil_proto.errors import InputError, StateError
from fcil_proto.head import transform
from fcil_proto.masking.codes import PairingCode
from fcil_proto.messages import ExtractorFile

_CODE, _PUBLIC = "helper", "public"
"""The names of the pairing code and the public images among the fleet's secrets."""


class MaskedFleet(NamedTuple):
    code: PairingCode
    epsilon: float | None
    public: PublicImages | None
    id: bytes


def read(db: sa.Connection) -> MaskedFleet | None:
    """Return the fleet's helper and ε, or None unless the fleet is masked."""
    row = fleet.read(db)
    if not row.is_masked:
        return None
    public = None if row.epsilon is None else PublicImages.load(fleet.secret(db, _PUBLIC))
    code = PairingCode.parse(fleet.secret(db, _CODE).decode())
    return MaskedFleet(code, row.epsilon, public, access.fleet_id(fleet.secret(db, "vouchers")))


def create(db: sa.Connection, settings: Settings) -> None:
    """Make a new fleet a masked one, if its settings name a helper.

    Call this once the fleet has any extractor that it was given.
    """
    if (settings.epsilon is None) != (settings.public is None):
        raise InputError("Differential privacy needs both --epsilon and --public images.")
    if settings.helper is None:
        if settings.epsilon is not None:
            raise InputError("The helper adds the noise, so --epsilon needs --helper CODE.")
        return
    code, row = PairingCode.parse(settings.helper), fleet.read(db)
    if method_named(row.method).needs_rounds:
        raise InputError(
            f"A masked fleet runs no rounds, which {row.method} needs. Leave --method out."
        )
    fleet.update(db, helper=code.key)
    fleet.set_secret(db, _CODE, code.text().encode())
    if settings.epsilon is None or settings.public is None:
        return
    if row.method != MASKED_METHOD:
        raise InputError("A fleet with --epsilon has a head of its own. Leave --method out.")
    if row.extractor is None:
        raise InputError("The public images need features, so --epsilon needs --extractor.")
    features = _public_features(db, Path(settings.public), fleet.extractors(db)[row.extractor])
    transformed = transform(features, row.transform)
    public = PublicImages.measure(transformed, row.transform, settings.epsilon)
    fleet.set_secret(db, _PUBLIC, public.stored())
    whitening = digest_of(public.whitening)
    fleet.update(db, epsilon=settings.epsilon, whitening=whitening, directions=len(public.codes))


def check(db: sa.Connection, settings: Settings) -> None:
    """Check that the settings keep an existing fleet's helper and ε, or raise StateError.

    A new code of the same helper is stored, since it gives the helper's new address.
    """
    row = fleet.read(db)
    advice = "Leave the setting out, or start a new fleet in another state folder."
    if settings.epsilon not in (None, row.epsilon):
        kind = "no ε" if row.epsilon is None else f"an ε of {row.epsilon:g}"
        raise StateError(f"This fleet has {kind}, and that cannot change. {advice}")
    if settings.helper is None:
        return
    code = PairingCode.parse(settings.helper)
    if code.key != row.helper:
        kind = "has another helper" if row.is_masked else "is not masked"
        raise StateError(f"This fleet {kind}, and that cannot change. {advice}")
    fleet.set_secret(db, _CODE, code.text().encode())


def _public_features(db: sa.Connection, path: Path, file: ExtractorFile) -> Floats:
    """Return the public images' features [N, D], from a .npy file or from a folder of images."""
    if not path.is_dir():
        return _load(path, file.dim)
    with tempfile.TemporaryDirectory(prefix="fcil-") as folder:
        extractor, output = Path(folder, "extractor.onnx"), Path(folder, "public.npy")
        extractor.write_bytes(fleet.extractor_data(db, file.sha256))
        # In a process of its own, since the server has no inference runtime in its memory.
        program = "from fcil_edge.cli.main import main; main()"
        options = f"--extractor={extractor}", f"--output={output}", f"--most={MOST_IMAGES}"
        command = [sys.executable, "-P", "-c", program, "features", *options, str(path.absolute())]
        if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
            raise InputError(
                f"The features of {path} could not be made, for the reason above. Mend that, or "
                "run `fcil-edge features` elsewhere and give --public its .npy file."
            )
        return _load(output, file.dim)


def _load(path: Path, dim: int) -> Floats:
    wanted = f"--public is a folder of images, or a .npy file of features with shape (N, {dim})"
    try:
        stored = np.lib.format.open_memmap(path, "r")
        if stored.ndim != 2 or stored.shape[1] != dim or stored.dtype.kind not in "fiub":
            raise ValueError(f"it holds {stored.dtype} {stored.shape}")
    except (OSError, ValueError) as error:
        raise InputError(f"{wanted}. {path}: {error}") from None
    count = min(len(stored), MOST_IMAGES)
    rows = np.array(stored[np.arange(count) * len(stored) // max(count, 1)], np.float32)
    if not (np.abs(rows) <= limits.MAGNITUDE).all():
        raise InputError(f"{path} holds NaN, infinity or a value past {limits.MAGNITUDE:g}.")
    return rows
