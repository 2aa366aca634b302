"""What trainers read of a server before they use it, under vLLM's names."""

from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.core import Gateway
from gateway.fronts.http.routes import Json
from seedspec.workers.policies import MAX_ADAPTERS, MAX_LORA_RANK

VLLM_PREFIX = "/vllm"
VLLM_VERSION = "0.36.0"  # the release whose routes for RL these follow

_LOGPROBS_MODES = {"raw": "raw_logprobs", "sampled": "processed_logprobs"}


async def describe_server(gateway: Gateway) -> Json:
    """Returns those of vLLM's settings that have a meaning here. None is a key or an address."""
    config, model = gateway.config, (await gateway.latest_catalog()).base.model
    verifiers = [info for lane in gateway.lanes if (info := lane.verifier.info)]
    return {
        "vllm_config": {
            "model_config": {
                "served_model_name": model.name,
                "dtype": f"torch.{model.fingerprint_parts['dtype']}",
                "max_model_len": model.context_length,
                "logprobs_mode": _LOGPROBS_MODES[config.replies.logprobs_mode],
                "return_sampling_mask": all(it.returns_sampling_masks for it in verifiers),
            },
            "lora_config": {"max_lora_rank": MAX_LORA_RANK, "max_loras": MAX_ADAPTERS},
            # One call updates every replica, so a trainer has one server to deal with.
            "parallel_config": {"data_parallel_size": 1, "tensor_parallel_size": 1},
            "weight_transfer_config": None,
        },
        "allows_updates": config.access.root is not None,
        "system_fingerprint": model.fingerprint,
        "weight_version": model.weight_version or None,
    }


class UnderVllmPrefix:
    """Serves every route under /vllm too, where only /version has an answer of its own.

    TRL takes /version for vLLM's, and would conclude from seedspec's that there are no masks.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path.startswith(f"{VLLM_PREFIX}/") and path != f"{VLLM_PREFIX}/version":
            scope["path"] = path.removeprefix(VLLM_PREFIX)
        await self._app(scope, receive, send)
