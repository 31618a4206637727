"""Probes the network from inside the sandbox, so that its isolation can be verified."""

import select
import socket
import time

# Long enough for a lost packet to be retransmitted.
CONNECT_TIMEOUT_SECONDS = 1.5


async def reach(host: str, ports: list[int]) -> list[int]:
    """Returns those of `ports` on which `host` accepts a TCP connection.

    This deliberately blocks the event loop, so that a helper that is starved of CPU does not mistake its own delay
    for a blocked connection.
    """
    pending_ports = {}
    for port in ports:
        probe = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        probe.setblocking(False)
        probe.connect_ex((host, port))
        pending_ports[probe] = port
    open_ports = []
    deadline = time.monotonic() + CONNECT_TIMEOUT_SECONDS
    while pending_ports:
        _, finished, _ = select.select([], pending_ports, [], max(deadline - time.monotonic(), 0))
        if not finished:
            break
        for probe in finished:
            with probe:
                port = pending_ports.pop(probe)
                if _is_connected(probe):
                    open_ports.append(port)
    for probe in pending_ports:
        probe.close()
    return sorted(open_ports)


def _is_connected(probe: socket.socket) -> bool:
    try:
        probe.getpeername()
    except OSError:
        return False
    return True
