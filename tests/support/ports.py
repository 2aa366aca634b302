"""Ports for servers that a test stops, and starts again at the same address."""

import socket
from contextlib import contextmanager


@contextmanager
def reserved_port(host="127.0.0.1"):
    """A port that the system gives to no other process meanwhile, even while no server has it.

    A server may listen there, since this socket never does.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]
