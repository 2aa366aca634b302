"""All that the gateway needs of a model: its tokenizer, chat template and EOS ids."""

from collections.abc import Mapping
from typing import Any

import jinja2

from gateway.text.chat_template import ChatTemplate
from seedspec.errors import InvalidRequestError, StartupError, one_line
from seedspec.fingerprint import config_digest, digest
from seedspec.model_files import TEMPLATE_FILES, ModelFiles
from seedspec.token_bytes import TokenBytes
from seedspec.types import Chat
from seedspec.vocabulary import Vocabulary, load_tokenizer


class TextCodec:
    def __init__(self, files: ModelFiles, chat_template: str | None = None) -> None:
        """`chat_template` is the source of one to use in place of the model's."""
        self.model = files.name
        self.tokenizer = load_tokenizer(files)
        self.vocabulary = Vocabulary.of(self.tokenizer)
        self.longest_token = max(map(len, self.tokenizer.get_vocab()))  # in characters
        self.token_bytes = TokenBytes(self.tokenizer)

        settings = files.read_json("tokenizer_config.json")
        special = _special_tokens(files.read_json("special_tokens_map.json"))
        special |= _special_tokens(settings)
        sources = {"default": chat_template} if chat_template else _templates(files, settings)
        try:
            self._templates = {name: ChatTemplate(text, special) for name, text in sources.items()}
        except jinja2.TemplateError as error:
            if chat_template:
                raise StartupError(f"cannot read --chat-template: {one_line(error)}") from error
            raise files.unreadable("the chat template", error) from error

        generation = files.read_json("generation_config.json")
        self.eos_token_ids = _listed_eos_ids(files, generation)
        if (eos := self.tokenizer.token_to_id(special.get("eos_token", ""))) is not None:
            self.eos_token_ids |= {eos}
        self._bos_token_id = self.tokenizer.token_to_id(special.get("bos_token", ""))

        self.fingerprint_parts = {
            "tokenizer": digest([files.read_json("tokenizer.json"), special]),
            "chat_template": digest(sources),
            "generation_config": digest([config_digest(generation), sorted(self.eos_token_ids)]),
        }

    def template_for(self, chat: Chat) -> ChatTemplate:
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidRequestError(
                "messages",
                "the model has no chat template; send text, or give the server a --chat-template",
            )
        return self._templates[name]

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        (encoding,) = self.tokenizer.encode_batch_fast(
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


def _templates(files: ModelFiles, settings: Mapping[str, Any]) -> dict[str, str]:
    """The sources of "default" and "tool_use", wherever the model keeps them."""
    stored = settings.get("chat_template")
    named = {"default": stored}
    if isinstance(stored, list):
        named = {entry["name"]: entry["template"] for entry in stored}
    found = {
        name: files.read_text(path) or named.get(name) for name, path in TEMPLATE_FILES.items()
    }
    return {name: source for name, source in found.items() if isinstance(source, str) and source}


def _listed_eos_ids(files: ModelFiles, generation: Mapping[str, Any]) -> frozenset[int]:
    filename, listed = "generation_config.json", generation.get("eos_token_id")
    if listed is None:
        filename, listed = "config.json", files.read_json("config.json").get("eos_token_id")
    ids = [] if listed is None else listed if isinstance(listed, list) else [listed]
    if any(type(token_id) is not int for token_id in ids):
        raise files.unreadable(filename, "eos_token_id is neither an id nor a list of ids")
    return frozenset(ids)
