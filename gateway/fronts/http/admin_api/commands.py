"""Each route for updates, as a translation onto the gateway's `Updates`."""

import grpc

from gateway.fronts.http.admin_api.calls import Call, Command
from gateway.fronts.http.admin_api.schemas import (
    LoadAdapterBody,
    PauseOptions,
    ResetOptions,
    UnloadAdapterBody,
    UpdateFromDiskBody,
    UpdateWeightsBody,
)
from gateway.fronts.http.errors import describe
from gateway.fronts.http.routes import Json
from seedspec.errors import InvalidRequestError, RequestError

NCCL_ROUTES = (
    "/init_weight_transfer_engine",
    "/start_weight_update",
    "/finish_weight_update",
    "/init_broadcaster",
)
_USE_A_FOLDER = (
    "weights are not taken over NCCL: save them, and send the folder to /update_weights_from_disk "
    "or /v1/load_lora_adapter. With TRL, give AsyncGRPOTrainer a LoRA adapter, or give GRPOTrainer "
    "the rollout function in seedspec.trl"
)
_ADAPTER_NAMES = {"name": "lora_name", "path": "lora_path"}


async def refuse_nccl() -> Json:
    raise RequestError(grpc.StatusCode.UNIMPLEMENTED, _USE_A_FOLDER)


def _check_is_from_disk(data: Json) -> None:
    if "update_info" in data:
        raise InvalidRequestError("update_info", _USE_A_FOLDER)


async def _update_from_disk(call: Call) -> Json:
    updates = call.updates
    pauses = call.body.keep_pause and not updates.is_paused
    if pauses:
        await updates.pause("keep", call.headers)
    try:
        outcome = await (_update_draft if call.body.selector == "draft" else _update_target)(call)
    except RequestError:
        if pauses:  # an update that fails changes nothing
            updates.resume()
        raise
    return {"success": True, **outcome, "num_paused_requests": updates.num_paused_requests}


async def _update_target(call: Call) -> Json:
    body = call.body
    model = await call.updates.update_weights(
        body.model_path,
        call.headers,
        abort=body.abort_all_requests,
        weight_version=body.weight_version,
    )
    return {
        "message": "The weights were updated.",
        "system_fingerprint": model.fingerprint,
        "weight_version": model.weight_version or None,
    }


async def _update_draft(call: Call) -> Json:
    for name in ("abort_all_requests", "weight_version"):
        if getattr(call.body, name):
            raise InvalidRequestError(name, "is only for the target: a drafter changes no reply")
    await call.updates.update_draft(call.body.model_path, call.headers)
    return {"message": "The drafter's weights were updated."}


def _describe_as_sglang(error: Exception) -> tuple[int, Json]:
    status, body = describe(error)
    failure = {"success": False, "message": body["error"]["message"], "num_paused_requests": 0}
    return status, failure | body


async def _update_weights(call: Call) -> Json:
    model = await call.updates.update_weights(call.body.weight_dir, call.headers)
    return {"status": "ok", "system_fingerprint": model.fingerprint}


async def _load_adapter(call: Call) -> str:
    name, path, replaces = call.body.lora_name, call.body.lora_path, call.body.load_inplace
    await call.updates.load_adapter(name, path, call.headers, replaces=replaces)
    return f"Success: LoRA adapter '{name}' added successfully."


async def _replace_adapter(call: Call) -> Json:
    """Loads in place, whatever the body says: prime-rl sends each version under one name."""
    name, path = call.body.lora_name, call.body.lora_path
    model = await call.updates.load_adapter(name, path, call.headers, replaces=True)
    return {"status": "ok", "system_fingerprint": model.fingerprint}


async def _unload_adapter(call: Call) -> str:
    name = call.body.lora_name
    try:
        await call.updates.unload_adapter(name, call.headers)
    except RequestError as error:
        if error.code is grpc.StatusCode.NOT_FOUND:
            raise RequestError(error.code, f"lora_name: {error}") from error
        raise
    return f"Success: LoRA adapter '{name}' removed successfully."


async def _pause(call: Call) -> Json:
    await call.updates.pause(call.options.mode, call.headers, clear_cache=call.options.clear_cache)
    return {"status": "paused"}


async def _resume(call: Call) -> Json:
    call.updates.resume()
    return {"status": "resumed"}


async def _reset_prefix_cache(call: Call) -> Json:
    await call.updates.reset_prefix_cache(call.headers)
    return {"success": True}


COMMANDS = [
    Command(
        path="/update_weights_from_disk",
        summary="Serve a checkpoint as the base or the drafter, as SGLang does",
        body=UpdateFromDiskBody,
        names={"path": "model_path"},
        describe_error=_describe_as_sglang,
        run=_update_from_disk,
    ),
    Command(
        path="/update_weights",
        summary="Serve a checkpoint as the base, as prime-rl does",
        body=UpdateWeightsBody,
        names={"path": "weight_dir"},
        check=_check_is_from_disk,
        run=_update_weights,
    ),
    Command(
        path="/v1/load_lora_adapter",
        summary="Serve a PEFT folder under a name",
        body=LoadAdapterBody,
        names=_ADAPTER_NAMES,
        is_text=True,
        run=_load_adapter,
    ),
    Command(
        path="/load_lora_adapter",
        summary="Serve a PEFT folder in place of any of its name, as prime-rl does",
        body=LoadAdapterBody,
        names=_ADAPTER_NAMES,
        run=_replace_adapter,
    ),
    Command(
        path="/v1/unload_lora_adapter",
        summary="Free an adapter's name",
        body=UnloadAdapterBody,
        is_text=True,
        run=_unload_adapter,
    ),
    Command(
        path="/pause",
        summary="Keep new requests waiting, and abort, finish or keep the rest",
        options=PauseOptions,
        run=_pause,
    ),
    Command(path="/resume", summary="End a pause", run=_resume),
    Command(
        path="/reset_prefix_cache",
        summary="Empty the prefix caches",
        options=ResetOptions,
        run=_reset_prefix_cache,
    ),
]
