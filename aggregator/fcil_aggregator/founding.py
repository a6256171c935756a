"""Creating a fleet in a new store, and checking an existing one against the settings."""

import json
import secrets
from pathlib import Path

import numpy as np
import safetensors
import sqlalchemy as sa

from fcil_aggregator import tls
from fcil_aggregator.methods import DEFAULT_METHOD, METHODS
from fcil_aggregator.settings import Settings
from fcil_aggregator.store import fleet, ledger, schema
from fcil_aggregator.view import look
from fcil_proto import limits
from fcil_proto.arrays import Array
from fcil_proto.errors import ExtractorError, InputError, RefusedError, StateError
from fcil_proto.messages import Contribute, Groups


def establish(db: sa.Connection, settings: Settings, prototypes: Path | None) -> None:
    is_new = db.scalar(sa.select(schema.fleet.c.format)) is None
    if is_new:
        method = settings.method or DEFAULT_METHOD
        # Trained prototypes are means of raw features, which cannot be transformed afterwards.
        transform = settings.transform or ("none" if prototypes else METHODS[method].transform)
        values = {"format": schema.FORMAT, "method": method, "transform": transform}
        db.execute(sa.insert(schema.fleet), values)
        fleet.set_secret(db, "authority", tls.new_authority())
        fleet.set_secret(db, "vouchers", secrets.token_bytes(32))
    row = fleet.read(db)
    for name in ("method", "transform"):
        if getattr(settings, name) not in (None, getattr(row, name)):
            raise StateError(
                f"This fleet's {name} is {getattr(row, name)}, and cannot change. Leave the "
                "setting out, or start a new fleet in another state folder."
            )
    if settings.extractor:
        data = Path(settings.extractor).read_bytes()
        file = fleet.describe(data)
        if row.extractor is None:
            fleet.add_extractor(db, file, data)
            fleet.serve_extractor(db, file.sha256)
        elif file.space not in {known.space for known in fleet.extractors(db).values()}:
            raise ExtractorError(
                f"{settings.extractor} is not this fleet's extractor. Leave --extractor out; "
                "to change it, run `aggregator upgrade`."
            )
    if prototypes and is_new:
        _seed(db, settings, prototypes)


def _seed(db: sa.Connection, settings: Settings, file: Path) -> None:
    """Enter the group means from `fcil-backbone` as the fleet's first task."""
    view = look(db, settings, None)
    if view.row.transform != "none":
        raise InputError('--prototypes holds raw features, so it needs `transform = "none"`.')
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            about = opened.metadata()
            means, counts, labels = map(opened.get_tensor, ("means", "counts", "labels"))
        for label, name in enumerate(json.loads(about["classes"])):
            rows = np.flatnonzero(labels == label)[: limits.GROUPS]
            groups = Groups(name, tuple(counts[rows].tolist()), Array.of(means[rows]))
            message = Contribute(secrets.token_bytes(16), about["space"], (groups,))
            view.check(message)
            ledger.append(db, "", message, settings.max_classes)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RefusedError) as error:
        raise InputError(
            f"{file} does not hold prototypes from fcil-backbone for this extractor: {error}"
        ) from None
    # No device is behind these, so no round should wait for one.
    db.execute(sa.delete(schema.contributions))
    fleet.close_task(db)
