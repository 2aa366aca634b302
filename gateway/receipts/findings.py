"""Compares a replayed reply with its receipt."""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace

from gateway.receipts.format import Receipt, RecordedCall
from gateway.text.codec import TextCodec
from gateway.validation.grammars import FORMATS
from gateway.validation.request import ValidRequest
from seedspec.errors import one_line
from seedspec.model.grammar import LLGUIDANCE_VERSION
from seedspec.model.token_bytes import TokenBytes
from seedspec.model.vocabulary import ADDED_TOKENS
from seedspec.types import Audit, Completion

_BEFORE_ADDED_TOKENS = (
    "the receipt is from before a correction, by which the tokens that only tokenizer_config.json "
    "declares are read, and special ones add no text"
)
_BEFORE_SPECIAL_STOPS = (
    "it goes on after a stop string: the receipt is from before a correction, by which a stop "
    "string may name a special token"
)
_BEFORE_THINKING = "a call within the thinking is text"
_BEFORE_DELTAS = (
    "a call is read after the thinking, in the template's own style, and even if it is unfinished"
)


async def compare(
    receipt: Receipt, request: ValidRequest, pieces: AsyncIterator[Completion], codec: TextCodec
) -> Audit:
    """Returns the first difference, if there is one. It reads no further than that."""
    audit = await _first_difference(receipt, request, pieces, codec)
    if audit.finding and ADDED_TOKENS in codec.fingerprint_parts.keys() - receipt.fingerprint_parts:
        return replace(audit, finding=f"{audit.finding}; {_BEFORE_ADDED_TOKENS}")
    if audit.proved and not request.stops_at_special_tokens:
        return replace(audit, finding=f"its tokens are proved, but {_BEFORE_SPECIAL_STOPS}")
    return audit


async def _first_difference(
    receipt: Receipt, request: ValidRequest, pieces: AsyncIterator[Completion], codec: TextCodec
) -> Audit:
    proved, text, reasoning, calls, finish_reason = 0, "", "", list[RecordedCall](), None
    async for piece in pieces:
        for index, token in enumerate(piece.token_ids):
            if receipt.token_ids[proved : proved + 1] != [token]:
                return Audit(_wrong_token(receipt, proved, token, codec.token_bytes), proved, token)
            if receipt.logprobs and receipt.logprobs[proved] != piece.logprobs[index].logprob:
                values = receipt.logprobs[proved], piece.logprobs[index].logprob
                return Audit(_differs(f"logprobs[{proved}]", *map(repr, values)), proved)
            proved += 1
        text, finish_reason = text + piece.text, piece.finish_reason
        reasoning += piece.reasoning_content
        calls += map(RecordedCall.of, piece.tool_calls)

    if proved < len(receipt.token_ids):
        return Audit(f"token_ids[{proved}] comes after the reply's end ({finish_reason})", proved)
    if correction := _correction_of_calls(receipt, request, text, calls):
        finding = "its tokens are proved, but its tool_calls are from before a correction, by which"
        return Audit(f"{finding} {correction}", proved)
    if finish_reason != receipt.finish_reason:
        return Audit(_differs("finish_reason", receipt.finish_reason, str(finish_reason)), proved)
    if calls != receipt.tool_calls:
        return Audit("tool_calls are not what its tokens spell", proved)
    if reasoning != receipt.reasoning_content:
        return Audit("reasoning_content is not what its tokens spell", proved)
    # A receipt does not say whether it is a chat's, whose reply drops SentencePiece's first space.
    spellings = {text, text.removeprefix(" ") if codec.has_space_prefix else text}
    return Audit("" if receipt.text in spellings else "text is not what its tokens spell", proved)


def _correction_of_calls(
    receipt: Receipt, request: ValidRequest, text: str, calls: list[RecordedCall]
) -> str:
    """Returns the correction by which some of a receipt's calls are now text, or some of its text
    is now calls. It is empty if their difference is any other.
    """
    if receipt.receipt_version > 1:
        return ""
    theirs, ours = Counter(receipt.tool_calls), Counter(calls)  # a model may repeat a call
    dropped, added = theirs - ours, ours - theirs
    if dropped:
        is_text = all(call.name in text and call.arguments in text for call in dropped)
        return _BEFORE_THINKING * (is_text and request.prompts[0].thinking is not None)
    return _BEFORE_DELTAS * (bool(added) and all(call.name in receipt.text for call in added))


def _wrong_token(receipt: Receipt, index: int, expected: int, token_bytes: TokenBytes) -> str:
    def shown(token: int) -> str:
        spelt = token_bytes[token] if 0 <= token < 2**31 else b""
        return f"{one_line(token, 20)} {spelt.decode(errors='backslashreplace')!r}"

    recorded = shown(receipt.token_ids[index]) if index < len(receipt.token_ids) else "missing"
    finding = _differs(f"token_ids[{index}]", recorded, shown(expected))
    given = receipt.parameters
    is_masked = given.tools or any(getattr(given, name) for name in FORMATS)
    if is_masked and receipt.llguidance != LLGUIDANCE_VERSION:
        theirs = one_line(receipt.llguidance, 20)
        finding += f"; llguidance was {theirs}, and is {LLGUIDANCE_VERSION} here"
    return finding


def _differs(field: str, recorded: str, expected: str) -> str:
    return f"{field} is {recorded}, where this model and seed give {expected}"
