"""The policies that requests may name, at one version."""

from dataclasses import replace

from gateway.config import GatewayConfig
from gateway.fleet.compatibility import Compatibility
from gateway.policies.policy import Policy
from gateway.text.codec import TextCodec
from gateway.validation.defaults import Defaults
from seedspec.errors import UnknownModelError
from seedspec.model.fingerprint import fingerprint
from seedspec.types import ModelInfo
from seedspec.workers.policies import ADAPTER_PART, Policies, Source


class Catalog:
    """The base and its adapters. Each has the fingerprint that a fresh server would give it."""

    def __init__(
        self, record: Policies, codec: TextCodec, workers: Compatibility, config: GatewayConfig
    ) -> None:
        assert workers.verifier
        self.record, base = record, record.base
        defaults = Defaults(config.replies, codec.generation_config)
        parts = {**base.fingerprint_parts, **codec.fingerprint_parts}
        parts |= defaults.fingerprint_parts | workers.drafting_parts
        model = ModelInfo(
            *(config.served_name, workers.verifier.context_length, workers.verifier.vocab_size),
            *(fingerprint(parts), parts, "" if base.path else workers.verifier.revision),
            weight_version=record.weight_version,
        )
        self.base = Policy(model, codec, defaults, base)
        self.adapters = {name: self._adapted(name, it) for name, it in record.adapters.items()}

    @property
    def models(self) -> list[ModelInfo]:
        return [policy.model for policy in (self.base, *self.adapters.values())]

    def named(self, name: str | None) -> Policy:
        """Returns the policy of a request's `model`, or raises UnknownModelError."""
        if name is None or name == self.base.model.name:
            return self.base
        if name not in self.adapters:
            raise UnknownModelError(name, self.base.model.name, len(self.adapters))
        return self.adapters[name]

    def with_adapter(self, digest: str | None) -> Policy | None:
        """Returns the policy that has that adapter, under whichever name, if one does."""
        return next((it for it in self.adapters.values() if it.id.adapter == digest), None)

    def _adapted(self, name: str, adapter: Source) -> Policy:
        base = self.base.model
        parts = {**base.fingerprint_parts, ADAPTER_PART: adapter.digest}
        model = replace(base, name=name, parent=base.name)
        model = replace(model, fingerprint=fingerprint(parts), fingerprint_parts=parts)
        return replace(self.base, model=model, adapter=adapter)
