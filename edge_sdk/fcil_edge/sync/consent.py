"""What a device has agreed to reveal. It holds the aggregator to that, whatever it is told."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import astuple, replace

from fcil_edge.storage import groups, verdicts
from fcil_edge.storage.records import Identity, Pins, StoredHelper
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import piece_maker
from fcil_learning.methods.registry import DEFAULT_METHOD, MASKED_METHOD, METHOD_NAMES
from fcil_proto import limits
from fcil_proto.errors import InputError, MissingExtraError, RefusedError
from fcil_proto.masking.codes import DeviceCode
from fcil_proto.messages import Plan

_UNCLIPPED_METHODS = frozenset(METHOD_NAMES) - {DEFAULT_METHOD, MASKED_METHOD}


@dataclass(frozen=True)
class Consent:
    """What the owner has said, beyond the pins: methods and modes to allow, and a limit on ε."""

    allowed: frozenset[str] = frozenset()
    epsilon: float | None = None
    rounds: bool = True

    @classmethod
    def of(cls, allow: Any, epsilon: object, *, rounds: bool) -> "Consent":
        """Make a `Consent` from an app's own arguments."""
        names = [allow] if isinstance(allow, str) else allow
        names = list(names) if isinstance(names, Iterable) else [names]
        if not all(isinstance(name, str) for name in names):
            raise InputError('`allow` is the name of a method, "masked" or "floor", or a list.')
        if epsilon is None:
            return cls(frozenset(names), None, rounds)
        limit = float(epsilon) if isinstance(epsilon, numbers.Real) else 0
        if isinstance(epsilon, bool) or not limits.LEAST_EPSILON <= limit <= limits.MOST_EPSILON:
            raise InputError(
                f"`epsilon` must be a number from {limits.LEAST_EPSILON:g} to "
                f"{limits.MOST_EPSILON:g}."
            )
        return cls(frozenset(names), limit, rounds)

    def pinned(self, identity: Identity) -> Identity:
        """Return the identity with the owner's limit on ε, so that the limit is remembered.

        It takes the place of the join code's limit.
        """
        if self.epsilon is None:
            return identity
        return replace(identity, epsilon=self.epsilon)

    def agreed(self, identity: Identity, plan: Plan) -> Identity:
        """Return the identity with any missing pins, and those that the owner lets the plan change.

        Raises RefusedError if the plan reveals more than the device has agreed to.
        """
        epsilon = plan.masking.epsilon if plan.masking else None
        offered = Pins(plan.method, plan.masking is not None, epsilon)
        pins = identity.pins or offered
        if plan.method != pins.method and self._gives_more_in_rounds(pins.method, plan):
            self._require(plan.method, f"updates of {plan.method!r}", repr(pins.method))
            pins = replace(pins, method=plan.method)
        helper, limit = identity.helper, identity.epsilon
        if limit is None:
            limit = replace(identity, pins=pins).strictest_epsilon
        if plan.masking is None and (pins.is_masked or helper or limit):
            self._require("floor", "group means that are not masked", "masked sums")
            return replace(identity, pins=Pins(pins.method), helper=None, epsilon=None)
        if limit is not None and epsilon is None:
            self._require("masked", "sums with no noise", f"an ε of {limit:g}")
            identity, pins = replace(identity, epsilon=None), replace(pins, is_masked=True)
        if limit is not None and epsilon is not None and epsilon > limit:
            remedy = f"epsilon={epsilon:g}, or --epsilon {epsilon:g}"
            raise _refusal(f"an ε of {epsilon:g}", f"{limit:g}", remedy)
        if helper:  # From here on the pins have the ε, and the helper approves each new extractor.
            spaces = () if _has_approved_extractor(helper, plan) else helper.spaces
            helper = replace(helper, epsilon=None, spaces=spaces)
        return replace(identity, pins=replace(pins, epsilon=epsilon), helper=helper)

    def _gives_more_in_rounds(self, pinned: str, plan: Plan) -> bool:
        """Return whether the plan's rounds may reveal more than those of the `pinned` method.

        Nothing is known of what another package's method reveals.
        """
        if not (self.rounds and plan.rounds) or plan.masking:
            return False
        return not (plan.method == DEFAULT_METHOD and pinned in _UNCLIPPED_METHODS)

    def _require(self, name: str, asked: str, agreed: str) -> None:
        if name not in self.allowed:
            raise _refusal(asked, agreed, f"allow={name!r}, or --allow {name!r}")


def _has_approved_extractor(helper: StoredHelper, plan: Plan) -> bool:
    return not helper.spaces or not set(helper.spaces).isdisjoint(plan.spaces)


def _refusal(asked: str, agreed: str, remedy: str) -> RefusedError:
    return RefusedError(
        "privacy",
        f"The aggregator asks for {asked}, and this device has agreed to {agreed} only, so it "
        f"sends nothing. If its owner agrees, open it with {remedy}.",
    )


def use_helper(store: DeviceStore, code: str | None) -> None:
    """Keep a helper code, if one is given. Raises InputError if it cannot be used."""
    earlier = helper = store.identity.helper
    if code:
        parsed = DeviceCode.parse(code)
        if earlier is None or (parsed.key, parsed.secret) != (earlier.key, earlier.secret):
            helper = StoredHelper(*astuple(parsed))
    if helper is None:
        return
    try:
        import fcil_proto.masking.seals  # noqa: F401
    except ImportError:
        raise MissingExtraError("cryptography 47 or newer", "masked") from None
    if helper == earlier:
        return
    with store.transaction() as db:
        # Each helper would unmask the same piece once.
        is_another = earlier is None or helper.key != earlier.key
        if is_another and groups.has_pieces(db, store.identity.membership):
            raise InputError(
                "This device has sent pieces to another helper. Give it a code from that one, or "
                "use a new state folder."
            )
        verdicts.seal_refused_again(db)
        masked = replace(store.identity, helper=helper)
        piece_maker.check_held_rows(store, masked)
        store.save_identity(masked)


def helper_problem(identity: Identity, plan: Plan) -> RefusedError | None:
    """Return why the device cannot share in a masked fleet, if it cannot."""
    helper, joined = identity.helper, identity.code
    if plan.masking is None:
        return None
    if helper is None:
        has = "no helper code"
    elif helper.key != plan.masking.helper:
        has = "a code of another helper than the fleet's"
    elif joined and helper.fleet not in (b"", joined.fleet):
        has = "a helper code for another fleet"
    elif not _has_approved_extractor(helper, plan):
        has = "a helper code for another extractor"
    else:
        return None
    return RefusedError(
        "helper",
        f"This is a masked fleet, and the device has {has}, so its images stay here. Get one "
        "from the helper's operator, and give it as helper=, --helper or FCIL_HELPER.",
    )
