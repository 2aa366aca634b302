"""All that the gateway needs of a model: its tokenizer, chat template and EOS ids."""

from collections.abc import Mapping
from typing import Any

import jinja2

from gateway.text.chat_template import ChatTemplate
from gateway.text.token_bytes import TokenBytes
from seedspec.errors import InvalidRequestError
from seedspec.fingerprint import config_digest, digest
from seedspec.model_files import ModelFiles
from seedspec.types import Chat
from seedspec.vocabulary import Vocabulary, load_tokenizer


class TextCodec:
    def __init__(self, files: ModelFiles) -> None:
        self.model = files.name
        self._tokenizer = load_tokenizer(files)
        self.vocabulary = Vocabulary.of(self._tokenizer)
        self.longest_token = max(map(len, self._tokenizer.get_vocab()))  # in characters
        definition = files.read_json("tokenizer.json")
        self.token_bytes = TokenBytes(self._tokenizer, definition.get("decoder"))

        settings = files.read_json("tokenizer_config.json")
        special = _special_tokens(files.read_json("special_tokens_map.json"))
        special |= _special_tokens(settings)
        source = files.read_text("chat_template.jinja") or _default_template(settings)
        try:
            self._template = ChatTemplate(source, special) if source else None
        except jinja2.TemplateError as error:
            raise files.unreadable("the chat template", error) from error

        generation = files.read_json("generation_config.json")
        self.eos_token_ids = _listed_eos_ids(files, generation)
        if (eos := self._tokenizer.token_to_id(special.get("eos_token", ""))) is not None:
            self.eos_token_ids |= {eos}
        self._bos_token_id = self._tokenizer.token_to_id(special.get("bos_token", ""))

        self.fingerprint_parts = {
            "tokenizer": digest([definition, special]),
            "chat_template": digest(source),
            "generation_config": digest([config_digest(generation), sorted(self.eos_token_ids)]),
        }

    def render(self, chat: Chat) -> str:
        if self._template is None:
            raise InvalidRequestError(
                "prompt.chat", "the model has no chat template; send text or token ids"
            )
        return self._template.render(chat)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        ids: list[int] = encoding.ids
        # Text that was rendered from a template has its BOS already.
        if ids[:2] == [self._bos_token_id] * 2 and encoding.special_tokens_mask[:2] == [1, 0]:
            del ids[0]
        return ids


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and the like. Each is stored as a string, or as an object."""
    named = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: value for name, value in named.items() if isinstance(value, str)}


def _default_template(settings: Mapping[str, Any]) -> str | None:
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    return source if isinstance(source, str) else None


def _listed_eos_ids(files: ModelFiles, generation: Mapping[str, Any]) -> frozenset[int]:
    filename, listed = "generation_config.json", generation.get("eos_token_id")
    if listed is None:
        filename, listed = "config.json", files.read_json("config.json").get("eos_token_id")
    ids = [] if listed is None else listed if isinstance(listed, list) else [listed]
    if any(type(token_id) is not int for token_id in ids):
        raise files.unreadable(filename, "eos_token_id is neither an id nor a list of ids")
    return frozenset(ids)
