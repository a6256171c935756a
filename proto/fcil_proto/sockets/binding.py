"""Listening sockets."""

import socket

from fcil_proto.errors import InputError
from fcil_proto.joincode import host_and_port


def bind(address: str, option: str) -> socket.socket:
    """Return a socket that listens on `address`. `[::]` takes IPv4 too.

    `option` is the command's option that an error tells the user to change.
    """
    host, port = host_and_port(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot listen on {address}: {error}. Change {option}.") from None
