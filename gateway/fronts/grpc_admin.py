"""The gRPC API for updates: a thin translation onto the gateway's."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.message import Message

from gateway.core import Gateway
from gateway.fronts.grpc import Context, parse, status_codes
from gateway.policies.updates import Headers
from seedspec.transport.api_messages import decode_pause_mode, encode_model
from seedspec.transport.rpc import headers_of
from seedspec.v1 import admin_pb2 as pb

_SERVICE = pb.DESCRIPTOR.services_by_name["AdminService"]
SERVICE_NAME = _SERVICE.full_name


class AdminServicer:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._updates = gateway, gateway.updates

    def add_to(self, server: grpc.aio.Server) -> None:
        calls: dict[str, Callable[[Any, Headers], Awaitable[Message]]] = {
            "UpdateWeights": self._update_weights,
            "UpdateDraftWeights": self._update_draft_weights,
            "LoadAdapter": self._load_adapter,
            "UnloadAdapter": self._unload_adapter,
            "Pause": self._pause,
            "Resume": self._resume,
            "ResetPrefixCache": self._reset_prefix_cache,
        }
        handlers = {name: self._guarded(name, call) for name, call in calls.items()}
        handlers["IsPaused"] = grpc.unary_unary_rpc_method_handler(self._is_paused)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)]
        )

    def _guarded(self, name: str, call: Callable[[Any, Headers], Awaitable[Message]]) -> Any:
        kind = message_factory.GetMessageClass(_SERVICE.methods_by_name[name].input_type)

        async def handle(data: bytes, context: Context) -> bytes:
            async with status_codes(context):
                with self._gateway.administering(headers := headers_of(context)):
                    response = await call(parse(kind, data), headers)
            return response.SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _update_weights(self, asked: pb.UpdateWeightsRequest, headers: Headers) -> Message:
        model = await self._updates.update_weights(
            asked.path, headers, abort=asked.abort, weight_version=asked.weight_version
        )
        return pb.UpdateWeightsResponse(model=encode_model(model))

    async def _update_draft_weights(
        self, asked: pb.UpdateDraftWeightsRequest, headers: Headers
    ) -> Message:
        await self._updates.update_draft(asked.path, headers)
        return pb.UpdateDraftWeightsResponse()

    async def _load_adapter(self, asked: pb.LoadAdapterRequest, headers: Headers) -> Message:
        load = self._updates.load_adapter
        model = await load(asked.name, asked.path, headers, replaces=asked.replace)
        return pb.LoadAdapterResponse(model=encode_model(model))

    async def _unload_adapter(self, asked: pb.UnloadAdapterRequest, headers: Headers) -> Message:
        await self._updates.unload_adapter(asked.name, headers)
        return pb.UnloadAdapterResponse()

    async def _pause(self, asked: pb.PauseRequest, headers: Headers) -> Message:
        mode = decode_pause_mode(asked.mode)
        await self._updates.pause(mode, headers, clear_cache=asked.clear_cache)
        return pb.PauseResponse()

    async def _resume(self, *_: object) -> Message:
        self._updates.resume()
        return pb.ResumeResponse()

    async def _reset_prefix_cache(self, _: Message, headers: Headers) -> Message:
        await self._updates.reset_prefix_cache(headers)
        return pb.ResetPrefixCacheResponse()

    async def _is_paused(self, _: bytes, context: Context) -> bytes:
        async with status_codes(context):
            self._gateway.keys.check(headers_of(context))
        return pb.IsPausedResponse(is_paused=self._updates.is_paused).SerializeToString()
