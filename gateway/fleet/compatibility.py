"""Which workers may serve together. A mismatch raises StartupError, naming both sides."""

import logging
from collections.abc import Mapping

from gateway.config import DraftSettings
from gateway.text.codec import TextCodec
from seedspec.errors import StartupError
from seedspec.model.fingerprint import differing_parts, digest, fingerprint
from seedspec.model.vocabulary import ADDED_TOKENS
from seedspec.types import ModelInfo
from seedspec.workers.messages import WorkerInfo
from seedspec.workers.sampling import Acceptance

logger = logging.getLogger(__name__)


class Compatibility:
    """Checks that each worker suits the gateway and the other workers.

    The first verifier to pass settles what is being served, and under the ratio rule so does the
    first drafter. Drafters are checked only once a verifier has passed.
    """

    def __init__(
        self,
        codec: TextCodec,
        served_name: str,
        draft: DraftSettings,
        flag_parts: Mapping[str, str],
    ) -> None:
        """`flag_parts` are what the gateway's flags add to the fingerprint."""
        self._codec = codec
        self._own_parts = {**codec.fingerprint_parts, **flag_parts}
        self._served_name = served_name
        self._draft = draft
        self._verifier: WorkerInfo | None = None
        self._drafter: WorkerInfo | None = None
        self.model: ModelInfo | None = None

    def check_verifier(self, worker: str, info: WorkerInfo) -> None:
        self._check_tokenizer(worker, info)
        added = self._codec.fingerprint_parts.get(ADDED_TOKENS)
        if info.fingerprint_parts.get(ADDED_TOKENS) != added:
            raise StartupError(
                f"refusing {worker}: it adds other tokens from tokenizer_config.json than this "
                "gateway does; give both the same file, and upgrade both together"
            )
        ours = self._codec.revision
        if not self._verifier and ours and info.revision not in ("", ours):
            logger.warning(
                "%s has the commit %r, and this gateway's tokenizer and template are from %s; "
                "give both the same --revision",
                *(worker, info.revision, ours),
            )
        self._verifier = self._verifier or info
        _check_replica(worker, info, self._verifier)
        _check_context(worker, info, self._verifier, "give each the same --max-model-len")
        if self._draft.acceptance is Acceptance.coupled:
            self._settle(self._verifier, {})

    def check_drafter(self, worker: str, info: WorkerInfo) -> None:
        target = self._verifier
        assert target is not None
        if info.tokenizer_hash:
            self._check_tokenizer(worker, info)
        if info.wants_hidden_state and _sizes(info) != _sizes(target):
            raise StartupError(
                f"refusing {worker}: its speculator {info.model!r} is for a model with "
                f"{_sizes(info)}, and {target.model!r} has {_sizes(target)}"
            )
        if self._draft.acceptance is Acceptance.coupled:
            return
        if not info.fingerprint_parts:
            raise StartupError(
                f"refusing {worker}: --acceptance ratio needs a draft model or a speculator, "
                f"not {info.model!r}"
            )
        _check_context(worker, info, target, "the ratio rule needs a lower --max-model-len")
        self._drafter = self._drafter or info
        _check_replica(worker, info, self._drafter)
        parts = {
            "acceptance": Acceptance.ratio.value,
            "drafter": digest(dict(info.fingerprint_parts)),
            "draft_length": str(self._draft.fixed_length),
        }
        self._settle(target, parts)

    def _settle(self, target: WorkerInfo, drafting: dict[str, str]) -> None:
        parts = {**target.fingerprint_parts, **self._own_parts, **drafting}
        self.model = ModelInfo(
            *(self._served_name, target.context_length, target.vocab_size),
            *(fingerprint(parts), parts, target.revision),
        )

    def _check_tokenizer(self, worker: str, info: WorkerInfo) -> None:
        if info.tokenizer_hash != self._codec.vocabulary.hash:
            raise StartupError(
                f"refusing {worker}: its model {info.model!r} has another tokenizer than "
                f"{self._codec.model!r}"
            )


def _check_replica(worker: str, info: WorkerInfo, first: WorkerInfo) -> None:
    if differing := differing_parts(info.fingerprint_parts, first.fingerprint_parts):
        remedy = ""
        if first.revision and info.revision != first.revision:
            remedy = f"; pin it to the revision that is being served, {first.revision}"
        raise StartupError(
            f"refusing {worker}: its model {info.model!r} differs from the one being served "
            f"in {', '.join(differing)}{remedy}"
        )


def _check_context(worker: str, info: WorkerInfo, target: WorkerInfo, remedy: str) -> None:
    if info.context_length < target.context_length:
        raise StartupError(
            f"refusing {worker}: its context is {info.context_length} tokens, and "
            f"{target.context_length} are being served; {remedy}"
        )


def _sizes(info: WorkerInfo) -> str:
    return f"vocab_size {info.embedding_rows} and hidden size {info.hidden_size}"
