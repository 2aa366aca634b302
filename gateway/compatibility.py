"""Which workers may serve together. A mismatch raises StartupError, naming both sides."""

from gateway.text.codec import TextCodec
from seedspec.errors import StartupError
from seedspec.fingerprint import differing_parts, fingerprint
from seedspec.protocol import WorkerInfo
from seedspec.types import ModelInfo


class Compatibility:
    """The first verifier to pass settles what is being served."""

    def __init__(self, codec: TextCodec, served_name: str) -> None:
        self._codec = codec
        self._served_name = served_name
        self.model: ModelInfo | None = None

    def check_drafter(self, worker: str, info: WorkerInfo) -> None:
        if info.tokenizer_hash:
            self._check_tokenizer(worker, info)

    def check_verifier(self, worker: str, info: WorkerInfo) -> None:
        self._check_tokenizer(worker, info)
        parts = {**info.fingerprint_parts, **self._codec.fingerprint_parts}
        if self.model is None:
            self.model = ModelInfo(
                self._served_name, info.context_length, info.vocab_size, fingerprint(parts), parts
            )
        if differing := differing_parts(parts, self.model.fingerprint_parts):
            raise StartupError(
                f"refusing {worker}: its model {info.model!r} differs from the one being served "
                f"in {', '.join(differing)}"
            )
        if info.context_length < self.model.context_length:
            raise StartupError(
                f"refusing {worker}: its context is {info.context_length} tokens, and "
                f"{self.model.context_length} are being served; give each the same --max-model-len"
            )

    def _check_tokenizer(self, worker: str, info: WorkerInfo) -> None:
        if info.tokenizer_hash != self._codec.vocabulary.hash:
            raise StartupError(
                f"refusing {worker}: its model {info.model!r} has another tokenizer than "
                f"{self._codec.model!r}"
            )
