"""The gateway's connections to its workers. Protobuf stops here."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import grpc

from seedspec.errors import SeedspecError, StartupError, one_line
from seedspec.protocol import Draft, ProposeEntry, Refusal, Verdict, VerifyEntry, WorkerInfo
from seedspec.rpc import CHANNEL_OPTIONS
from seedspec.v1 import draft_pb2, draft_pb2_grpc, verify_pb2, verify_pb2_grpc, worker_pb2

logger = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 2.0
_WORKER_GONE = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.FAILED_PRECONDITION,
}


class WorkerError(SeedspecError):
    """A whole call failed."""

    def __init__(self, error: grpc.aio.AioRpcError) -> None:
        super().__init__(f"{error.code().name}: {one_line(error.details())}")
        self.retryable = error.code() in _WORKER_GONE  # as against a call that it could not do
        self.timed_out = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED


class WorkerLink(ABC):
    """A link is up from a handshake that passed `check` until a call fails."""

    role: ClassVar[str]

    def __init__(self, address: str, check: Callable[[str, WorkerInfo], None]) -> None:
        """`check` takes the link's name and what the worker says of itself, and may raise."""
        self.name = f"the {self.role} at {address}"
        self.info: WorkerInfo | None = None  # None while the link is down
        self.free_pages = 0
        self.wants_hidden_state = False  # by its last handshake, so also while it is down
        self._check = check
        self._complaint: str | None = None  # the last that was logged
        self._released: list[str] = []
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)

    async def connect(self) -> WorkerInfo:
        with self._call():
            reply = await self._handshake()
        info = WorkerInfo.decode(reply)
        self._check(self.name, info)
        self.info, self.free_pages = info, reply.load.free_pages
        self.wants_hidden_state = info.wants_hidden_state
        self._complaint = None
        logger.info("connected to %s", self.name)
        return info

    async def try_connect(self) -> WorkerInfo | None:
        """`connect` for a gateway that is already serving, which no worker may bring down."""
        try:
            return await self.connect()
        except WorkerError:
            return None
        except StartupError as mismatch:
            if str(mismatch) != self._complaint:
                self._complaint = str(mismatch)
                logger.error("%s", mismatch)
            return None

    def release(self, sequence_id: str) -> None:
        """The worker hears of it with the next call. If the link is down, the lease runs out."""
        if self.info:
            self._released.append(sequence_id)

    @property
    def has_releases(self) -> bool:
        return bool(self._released)

    async def close(self) -> None:
        await self._channel.close()

    @abstractmethod
    async def _handshake(self) -> worker_pb2.WorkerInfo: ...

    def _take_releases(self) -> list[str]:
        released, self._released = self._released, []
        return released

    @contextmanager
    def _call(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            self.info = None
            raise WorkerError(error) from error


class VerifierLink(WorkerLink):
    role = "verifier"

    def __init__(self, address: str, check: Callable[[str, WorkerInfo], None]) -> None:
        super().__init__(address, check)
        self._stub = verify_pb2_grpc.VerifyServiceStub(self._channel)

    async def _handshake(self) -> worker_pb2.WorkerInfo:
        request = verify_pb2.VerifyServiceHandshakeRequest()
        return (await self._stub.Handshake(request, timeout=_HANDSHAKE_SECONDS)).info

    async def verify(self, entries: Sequence[VerifyEntry]) -> list[Verdict | Refusal]:
        request = verify_pb2.VerifyRequest(
            worker_id=self.info.worker_id if self.info else "",
            released=self._take_releases(),
            entries=[entry.encode() for entry in entries],
        )
        with self._call():
            response = await self._stub.Verify(request)
        self.free_pages = response.load.free_pages
        return [
            Refusal.decode(r.refusal) if r.HasField("refusal") else Verdict.decode(r.verdict)
            for r in response.results
        ]


class DrafterLink(WorkerLink):
    role = "drafter"

    def __init__(self, address: str, check: Callable[[str, WorkerInfo], None]) -> None:
        super().__init__(address, check)
        self._stub = draft_pb2_grpc.DraftServiceStub(self._channel)

    async def _handshake(self) -> worker_pb2.WorkerInfo:
        request = draft_pb2.DraftServiceHandshakeRequest()
        return (await self._stub.Handshake(request, timeout=_HANDSHAKE_SECONDS)).info

    async def propose(
        self, entries: Sequence[ProposeEntry], deadline_seconds: float
    ) -> list[Draft | Refusal]:
        request = draft_pb2.ProposeRequest(
            worker_id=self.info.worker_id if self.info else "",
            released=self._take_releases(),
            entries=[entry.encode() for entry in entries],
        )
        with self._call():
            response = await self._stub.Propose(request, timeout=deadline_seconds)
        self.free_pages = response.load.free_pages
        return [
            Refusal.decode(r.refusal) if r.HasField("refusal") else Draft.decode(r.draft)
            for r in response.results
        ]
