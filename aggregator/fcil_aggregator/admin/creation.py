"""Creating a fleet in a new store, and checking an existing one against the settings."""

import json
import secrets
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors
import sqlalchemy as sa

from fcil_aggregator.pooling import setup as masked
from fcil_aggregator.settings import Settings
from fcil_aggregator.store import fleet, ledger, schema
from fcil_aggregator.store.classes import Room
from fcil_aggregator.store.database import stored_format
from fcil_aggregator.store.entries import Sender
from fcil_aggregator.store.intake import Quotas
from fcil_learning.methods.registry import DEFAULT_METHOD, MASKED_METHOD, method_named
from fcil_proto import limits
from fcil_proto.arrays import Array
from fcil_proto.errors import ExtractorError, InputError, ProtocolError, StateError
from fcil_proto.messages import SHORT_ID_BYTES, Contribute, Groups
from fcil_proto.vectors import vector_file, vector_name


def create_or_check(
    db: sa.Connection,
    settings: Settings,
    prototypes: Path | None,
    new_authority: Callable[[], bytes],
) -> None:
    is_new = stored_format(db) is None
    if is_new:
        is_raw = prototypes is not None or settings.features is not None
        _create(db, settings, new_authority(), is_raw=is_raw)
    if settings.features or settings.space:
        _check_vectors(db, settings, is_new=is_new)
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
        if row.extractor is None or vector_name(fleet.extractors(db)[row.extractor].space):
            fleet.add_extractor(db, file, data)
            fleet.serve_extractor(db, file.sha256)
        elif file.space not in {known.space for known in fleet.extractors(db).values()}:
            raise ExtractorError(
                f"{settings.extractor} is not this fleet's extractor. Leave --extractor out; "
                "to change it, run `aggregator upgrade`."
            )
    (masked.create if is_new else masked.check)(db, settings)
    for name in ("batch_views", "public"):
        if getattr(settings, name) is not None and not fleet.read(db).is_masked:
            raise InputError(
                f"`{name}` is for a masked fleet, and this one has no `helper`. Leave the setting "
                "out, or start a new fleet with a code from `aggregator helper pair` as `helper`."
            )
    if prototypes and is_new:
        if settings.epsilon is not None:
            raise InputError("--prototypes have no noise, so they cannot be in a fleet with an ε.")
        _enter_prototypes(db, settings, prototypes)


def _check_vectors(db: sa.Connection, settings: Settings, *, is_new: bool) -> None:
    """Make a new fleet one of plain vectors, and check that any other is one already.

    Any other must be one already.
    """
    if settings.extractor:
        raise InputError("Give --extractor for images, or --features and --space for vectors.")
    if is_new:
        if not (settings.features and settings.space):
            raise InputError(
                "A fleet of plain vectors needs both --features N, their length, and --space NAME, "
                "which its devices give too so that two embeddings cannot mix."
            )
        file, content = vector_file(settings.space, settings.features)
        fleet.add_extractor(db, file, content)
        fleet.serve_extractor(db, file.sha256)
        return
    own = fleet.extractors(db).get(fleet.read(db).extractor or "")
    name, dim = (vector_name(own.space), own.dim) if own else (None, None)
    if name is None or settings.space not in (None, name) or settings.features not in (None, dim):
        kind = f"{dim} features of the space {name!r}" if name else "images"
        raise StateError(
            f"This fleet is for {kind}, and cannot change. Leave --features and --space out, or "
            "start a new fleet in another state folder."
        )


def _create(db: sa.Connection, settings: Settings, authority: bytes, *, is_raw: bool) -> None:
    method = settings.method or (MASKED_METHOD if settings.helper else DEFAULT_METHOD)
    # Trained prototypes are means of raw features, which cannot be transformed afterwards.
    # Plain vectors are standardised instead, since their lengths may have a meaning.
    transform = settings.transform or ("none" if is_raw else method_named(method).transform)
    values = {"format": schema.FORMAT, "method": method, "transform": transform}
    db.execute(sa.insert(schema.fleet), values)
    db.execute(sa.insert(schema.alembic_version), {"version_num": str(schema.FORMAT)})
    keys = {"authority": authority, "vouchers": secrets.token_bytes(32)}
    db.execute(sa.insert(schema.secrets), [{"name": k, "value": v} for k, v in keys.items()])


def _enter_prototypes(db: sa.Connection, settings: Settings, file: Path) -> None:
    """Enter the group means from `fcil-backbone` as the fleet's first task."""
    row = fleet.read(db)
    if row.transform != "none":
        raise InputError('--prototypes holds raw features, so it needs `transform = "none"`.')
    extractor = fleet.extractors(db).get(row.extractor or "")
    quotas = Quotas(Room(settings.max_classes, settings.max_classes), 2**62)
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            about = opened.metadata()
            means, counts, labels = map(opened.get_tensor, ("means", "counts", "labels"))
        if extractor is None or about["space"] != extractor.space:
            raise ValueError("they come from an extractor that is not the fleet's")
        for label, name in enumerate(json.loads(about["classes"])):
            rows = np.flatnonzero(labels == label)[: limits.GROUPS]
            ids = tuple(secrets.token_bytes(SHORT_ID_BYTES) for _ in rows)
            groups = Groups(name, ids, tuple(counts[rows].tolist()), Array.of(means[rows]))
            groups.means.expect(len(rows), extractor.dim)
            message = Contribute(secrets.token_bytes(16), extractor.space, (groups,))
            if reason := ledger.contribute(db, Sender("", ""), message, quotas).reason:
                raise ValueError(reason)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, ProtocolError) as error:
        raise InputError(
            f"{file} does not hold prototypes from fcil-backbone for this extractor: {error}"
        ) from None
    # No device is behind these, so no round should wait for one.
    db.execute(sa.delete(schema.entries))
    fleet.close_task(db)
