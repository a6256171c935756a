"""The terms under which the helper serves its one fleet. Only its operator can change them."""

import hashlib
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.helper.schema import terms
from fcil_proto.errors import InputError


class FleetTerms(NamedTuple):
    """A fleet's id, its ε, and the spaces of its extractors. Empty fields are not known yet."""

    fleet: bytes = b""
    epsilon: float | None = None
    spaces: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        """The id by which an operator approves the terms, so that they cannot change meanwhile."""
        return hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:20]

    def with_those_of(self, other: "FleetTerms") -> "FleetTerms":
        """Return these terms as updated by `other`.

        A fleet keeps its earlier extractors, since pieces of those may still wait.
        """
        is_same_fleet = self.fleet in (b"", other.fleet) or not other.fleet
        spaces = {*other.spaces, *(self.spaces if is_same_fleet else ())}
        return FleetTerms(other.fleet or self.fleet, other.epsilon, tuple(sorted(spaces)))


def read(db: sa.Connection, *, is_approved: bool) -> FleetTerms | None:
    """Return the terms that the helper serves, or those that wait for its operator, if any."""
    row = db.execute(sa.select(terms).where(terms.c.is_approved == is_approved)).first()
    return FleetTerms(row.fleet, row.epsilon, tuple(row.spaces)) if row else None


def _write(db: sa.Connection, new: FleetTerms, *, is_approved: bool) -> None:
    if new != read(db, is_approved=is_approved):
        db.execute(sa.delete(terms).where(terms.c.is_approved.in_({is_approved, False})))
        db.execute(sa.insert(terms), new._asdict() | {"is_approved": is_approved})


def admit(db: sa.Connection, asked: FleetTerms) -> bool:
    """Return whether the helper serves the `asked` terms.

    It adopts what it did not know, and notes any change for its operator to approve.
    """
    known = read(db, is_approved=True) or asked
    new = known.with_those_of(asked)
    is_approved = (
        known.fleet in (b"", new.fleet)
        and known.epsilon == new.epsilon
        and (not known.spaces or set(known.spaces) == set(new.spaces))
    )
    _write(db, new, is_approved=is_approved)
    return is_approved


def approve(db: sa.Connection, terms_id: str) -> FleetTerms:
    """Approve the terms that wait, and return them.

    Raises InputError unless their id is `terms_id`.
    """
    asked = read(db, is_approved=False)
    if asked is None or asked.id != terms_id:
        raise InputError(
            f"No terms {terms_id!r} wait for approval. `aggregator helper terms` shows any that do."
        )
    _write(db, asked, is_approved=True)
    return asked
