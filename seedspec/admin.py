"""The clients' calls that change what a gateway serves. docs/rl.md describes them.

A path is one on the server's machines, under --allow-updates.
"""

import os
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

from google.protobuf.message import Message

from seedspec.errors import InvalidRequestError
from seedspec.transport.api_messages import decode_model, encode_pause_mode
from seedspec.types import ModelInfo, PauseMode
from seedspec.v1 import admin_pb2 as pb

Folder: TypeAlias = str | os.PathLike[str]


class Admin(ABC):
    def update_weights(
        self,
        path: Folder,
        *,
        abort: bool = False,
        weight_version: str = "",
        timeout: float | None = None,
    ) -> ModelInfo:
        """Makes a checkpoint the base. Replies under way finish on theirs, unless `abort`."""
        request = _update_request(path, abort, weight_version)
        return decode_model(self._administer(request, timeout).model)

    def update_draft_weights(self, path: Folder, *, timeout: float | None = None) -> None:
        """Gives the drafters new weights, which changes no reply."""
        self._administer(pb.UpdateDraftWeightsRequest(path=_path(path)), timeout)

    def load_adapter(
        self, name: str, path: Folder, *, replace: bool = False, timeout: float | None = None
    ) -> ModelInfo:
        """Serves a PEFT folder to the requests that give `name` as their `model`."""
        request = pb.LoadAdapterRequest(name=_text("name", name), path=_path(path), replace=replace)
        return decode_model(self._administer(request, timeout).model)

    def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        self._administer(pb.UnloadAdapterRequest(name=_text("name", name)), timeout)

    def pause(
        self, mode: PauseMode = "keep", *, clear_cache: bool = False, timeout: float | None = None
    ) -> None:
        """Has new requests wait for `resume`. `mode` is for the replies under way."""
        request = pb.PauseRequest(mode=encode_pause_mode(mode), clear_cache=clear_cache)
        self._administer(request, timeout)

    def resume(self, *, timeout: float | None = None) -> None:
        self._administer(pb.ResumeRequest(), timeout)

    def is_paused(self, *, timeout: float | None = None) -> bool:
        return bool(self._administer(pb.IsPausedRequest(), timeout).is_paused)

    def reset_prefix_cache(self, *, timeout: float | None = None) -> None:
        self._administer(pb.ResetPrefixCacheRequest(), timeout)

    @abstractmethod
    def _administer(self, request: Message, timeout: float | None) -> Any:
        """Makes the call that takes that kind of request, and returns its response."""


class AsyncAdmin(ABC):
    """`Admin`, for asyncio."""

    async def update_weights(
        self,
        path: Folder,
        *,
        abort: bool = False,
        weight_version: str = "",
        timeout: float | None = None,
    ) -> ModelInfo:
        request = _update_request(path, abort, weight_version)
        return decode_model((await self._administer(request, timeout)).model)

    async def update_draft_weights(self, path: Folder, *, timeout: float | None = None) -> None:
        await self._administer(pb.UpdateDraftWeightsRequest(path=_path(path)), timeout)

    async def load_adapter(
        self, name: str, path: Folder, *, replace: bool = False, timeout: float | None = None
    ) -> ModelInfo:
        request = pb.LoadAdapterRequest(name=_text("name", name), path=_path(path), replace=replace)
        return decode_model((await self._administer(request, timeout)).model)

    async def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        await self._administer(pb.UnloadAdapterRequest(name=_text("name", name)), timeout)

    async def pause(
        self, mode: PauseMode = "keep", *, clear_cache: bool = False, timeout: float | None = None
    ) -> None:
        request = pb.PauseRequest(mode=encode_pause_mode(mode), clear_cache=clear_cache)
        await self._administer(request, timeout)

    async def resume(self, *, timeout: float | None = None) -> None:
        await self._administer(pb.ResumeRequest(), timeout)

    async def is_paused(self, *, timeout: float | None = None) -> bool:
        return bool((await self._administer(pb.IsPausedRequest(), timeout)).is_paused)

    async def reset_prefix_cache(self, *, timeout: float | None = None) -> None:
        await self._administer(pb.ResetPrefixCacheRequest(), timeout)

    @abstractmethod
    async def _administer(self, request: Message, timeout: float | None) -> Any: ...


def method_for(request: Message) -> str:
    return request.DESCRIPTOR.name.removesuffix("Request")


def _update_request(path: Folder, abort: bool, weight_version: str) -> Message:
    label = _text("weight_version", weight_version)
    return pb.UpdateWeightsRequest(path=_path(path), abort=abort, weight_version=label)


def _path(path: Folder) -> str:
    return _text("path", os.fspath(path) if isinstance(path, os.PathLike) else path)


def _text(field: str, value: object) -> str:
    """Refuses by name what protobuf would refuse without one."""
    if not isinstance(value, str):
        raise InvalidRequestError(field, f"must be text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(field, "holds bytes that are not UTF-8") from None
    return value
