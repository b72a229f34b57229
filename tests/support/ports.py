"""Loopback ports for servers that take a while to start, restart, or never listen."""

import socket
from contextlib import suppress

# Below the ports that the system hands to any connection, which could take ours at any moment.
PORTS = range(20_000, 32_000)


def free_port():
    """It stays this process's, because the others pass over a number whose UDP port is bound."""
    for port in PORTS:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as reservation:
            # The reservation comes first, or the probe could be in the way of the port's owner.
            reservation.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            reservation.detach()  # Open until the process ends.
            return port
    raise RuntimeError(f"No port from {PORTS[0]} to {PORTS[-1]} is free.")
