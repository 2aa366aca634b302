"""The tokenizer and the template of an updated base, which a verifier supplies."""

import asyncio

from gateway.config import ReplySettings
from gateway.policies.replica import Replica
from gateway.text.codec import TextCodec
from gateway.validation.defaults import Defaults
from seedspec.workers.policies import Source

_MOST_KEPT = 2  # the current base's, and that of an update under way


class Codecs:
    """Makes a codec for each set of files. A trainer's checkpoints all have the same."""

    def __init__(self, starting: TextCodec, settings: ReplySettings) -> None:
        self.starting, self._settings = starting, settings
        self._known: dict[str, TextCodec] = {}  # by `files_digest`, the latest last

    def known(self, base: Source) -> TextCodec | None:
        return self._known.get(base.files_digest) if base.path else self.starting

    async def read(self, replica: Replica, base: Source) -> str:
        """Makes a base's codec known, and returns its `files_digest`.

        The files come from the verifier, which has them even after the folder has gone. It raises
        StartupError if a fresh gateway would.
        """
        latest, codec = next(reversed(self._known.items()), ("", self.starting))
        digest, texts = await replica.read_files(base, latest)
        if digest != latest:
            codec = self._known.get(digest) or await asyncio.to_thread(self._make, base.path, texts)
        self._known.pop(digest, None)
        self._known = dict([*self._known.items(), (digest, codec)][-_MOST_KEPT:])
        return digest

    def _make(self, path: str, texts: dict[str, str]) -> TextCodec:
        codec = self.starting.with_texts(path, texts)
        Defaults(self._settings, codec.generation_config)
        return codec
