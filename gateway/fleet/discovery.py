"""From --verifier and --drafter to the workers' addresses. A name may stand for several."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from seedspec.errors import StartupError, one_line
from seedspec.transport.rpc import join_address

logger = logging.getLogger(__name__)

# Its own threads, since a lookup can hang, and the default ones tokenise.
_THREADS = ThreadPoolExecutor(4, thread_name_prefix="dns")


@dataclass(frozen=True)
class Target:
    address: str  # IP:PORT
    host: str = field(compare=False)  # as it was given: the name in the worker's certificate


def look_up(host: str) -> list[str]:
    """Returns a name's addresses: the IPv4 ones if it has any, since a worker with both kinds is
    not two.
    """
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ipv4 = [each for each in found if each[0] == socket.AF_INET]
    return sorted({str(each[4][0]) for each in ipv4 or found})


class Discovery:
    def __init__(self, flag: str, addresses: Iterable[str]) -> None:
        self._found: dict[tuple[str, int], list[str] | None] = {
            _split(flag, address): None for address in addresses
        }

    async def targets(self) -> list[Target]:
        """Resolves the names, and returns the workers behind them.

        A name that fails to resolve keeps its last addresses: DNS may fail while they live.
        """
        await asyncio.gather(*(self._resolve(*name) for name in self._found))
        targets = (
            Target(join_address(ip, port), host)
            for (host, port), ips in self._found.items()
            for ip in ips or ()
        )
        return list(dict.fromkeys(targets))

    async def _resolve(self, host: str, port: int) -> None:
        try:
            self._found[host, port] = [str(ipaddress.ip_address(host))]
        except ValueError:
            try:
                self._found[host, port] = await asyncio.wrap_future(_THREADS.submit(look_up, host))
            except (OSError, UnicodeError) as error:
                if self._found[host, port] is None:
                    logger.warning("%r does not resolve yet: %s", host, one_line(error))
                    self._found[host, port] = []


def _split(flag: str, address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port[:6]) < 65536):
        raise StartupError(f"{flag} must be HOST:PORT, not {address!r}")
    return host.removeprefix("[").removesuffix("]"), int(port)
