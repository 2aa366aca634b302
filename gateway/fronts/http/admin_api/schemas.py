"""The bodies and the query strings of the routes for updates."""

from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from gateway.fronts.http.schemas import _Object
from seedspec.types import PauseMode


class UpdateFromDiskBody(_Object):
    # A prefix is cached under its policy, so none is ever stale. The rest tune SGLang's workers.
    harmless = frozenset(
        {"flush_cache", "recapture_cuda_graph", "rid", "token_step", "torch_empty_cache"}
    )
    neutral: ClassVar = {"is_async": False}

    model_path: str
    selector: Literal["target", "draft"] = "target"
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False
    weight_version: str = ""
    keep_pause: bool = False


class UpdateWeightsBody(_Object):
    harmless = frozenset({"skip_prefix_cache_reset"})

    weight_dir: str


class LoadAdapterBody(_Object):
    neutral: ClassVar = {"is_3d_lora_weight": False}

    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadAdapterBody(_Object):
    harmless = frozenset({"lora_int_id"})

    lora_name: str


class NoBody(_Object):
    """It has no fields. A `mode` that was sent here and ignored would abort every reply."""


class NoOptions(BaseModel):
    """A query string. Its values are all text, so its types are not strict."""

    model_config = ConfigDict(extra="forbid")


class PauseOptions(NoOptions):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class ResetOptions(NoOptions):
    reset_running_requests: bool = Field(False, description="It has no effect.")
    reset_external: bool = Field(False, description="It has no effect.")
