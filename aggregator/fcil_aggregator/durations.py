"""Lengths of time, as an operator writes them."""

import re

from fcil_proto.errors import InputError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_of(text: object) -> float:
    """Return the seconds in a time such as "90d".

    Raises InputError for anything else, even a bare number, which may have been meant in any unit.
    """
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd])", str(text).strip().lower())
    if not match:
        raise InputError(f"{text!r} is not a time such as '30m', '12h' or '90d'")
    return float(match[1]) * _UNITS[match[2]]
