"""A model's tokenizer, and the identity of its vocabulary."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from seedspec.errors import StartupError
from seedspec.fingerprint import digest
from seedspec.model_files import ModelFiles


def load_tokenizer(files: ModelFiles) -> Tokenizer:
    text = files.read_text("tokenizer.json")
    if text is None:
        raise StartupError(
            f"model {files.name!r} has no tokenizer.json; "
            "transformers' AutoTokenizer writes one with save_pretrained"
        )
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise files.unreadable("tokenizer.json", error) from error
    # Some files were saved with these on, which would change prompts silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@dataclass(frozen=True)
class Vocabulary:
    """Two models can share token ids exactly when their vocabularies are equal."""

    size: int
    hash: str

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Vocabulary":
        ids = tokenizer.get_vocab(with_added_tokens=True)
        return Vocabulary(max(ids.values(), default=-1) + 1, digest(ids))
