"""What one request runs on."""

from dataclasses import dataclass
from functools import cached_property

from gateway.text.codec import TextCodec
from gateway.validation.defaults import Defaults
from seedspec.types import ModelInfo
from seedspec.workers.policies import PolicyId, Source


@dataclass(frozen=True, eq=False)
class Policy:
    """A base and at most one adapter, with the tokenizer, template and defaults of that base."""

    model: ModelInfo
    codec: TextCodec
    defaults: Defaults
    base: Source
    adapter: Source | None = None

    @cached_property
    def id(self) -> PolicyId:
        return PolicyId(self.base.digest, self.adapter.digest if self.adapter else "")

    @cached_property
    def digests(self) -> frozenset[str]:
        """Those that a verifier must have loaded to run it."""
        return frozenset(filter(None, self.id))
