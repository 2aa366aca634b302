"""The reader of `seedspec replay`'s file, and the gateway's reader of a receipt."""

import io
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

from gateway.config import ReplySettings
from gateway.policies.policy import Policy
from gateway.receipts.audit import read_replay
from gateway.receipts.format import parse
from gateway.text.codec import TextCodec
from gateway.validation.defaults import Defaults
from seedspec import ModelInfo, RequestError
from seedspec.model.files import ModelFiles
from seedspec.model.fingerprint import fingerprint
from seedspec.transport.strict_json import parse_object
from seedspec.workers.policies import Source
from seedspec_cli.replay.claims import claims_in
from seedspec_cli.replay.records import split_records
from tests.fuzz import inputs
from tests.support import thinking, tokenizers

_PARTS = {"numerics": "1", "reasoning_parser": "auto", "weights": "0"}
MODEL = ModelInfo("toy", 64, 100, fingerprint(_PARTS), _PARTS)
with tempfile.TemporaryDirectory() as folder:
    tokenizers.save(Path(folder), template=thinking.template())
    Path(folder, "config.json").write_text("{}")
    CODEC = TextCodec(ModelFiles.locate(folder))
_POLICY = Policy(MODEL, CODEC, Defaults(ReplySettings(), {}), Source())
_CATALOG = SimpleNamespace(base=_POLICY, with_adapter=lambda _: None)

_PARAMETERS = {
    **{"max_tokens": 2, "min_tokens": 0, "temperature": 0.8, "top_k": 0, "top_p": 1.0},
    **{"min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0},
    **{"logit_bias": {"5": -2.5}, "logprobs_mode": "raw", "stop": ["}"], "end_token_ids": [2]},
    **{"json_object": False, "json_schema": None, "regex": None, "choice": None, "tools": None},
}
_CALL = {"name": "clock", "arguments": '{"zone": "{"}'}
_TOOLS = {
    **{"style": "tagged", "required": True, "several": False},
    "offered": [{"name": "clock", "parameters": '{"type": "object"}', "strict": True}],
}
RECEIPT = {
    **{"receipt_version": 1, "model": "toy", "fingerprint": MODEL.fingerprint},
    **{"fingerprint_parts": _PARTS, "context_length": 64, "llguidance": "1", "seed": 7},
    **{"choice": 0, "parameters": _PARAMETERS, "prompt_token_ids": [1, 3], "token_ids": [4, 5]},
    **{"logprobs": [-0.5, -1.0], "text": 'é{"\\', "tool_calls": [_CALL], "finish_reason": "length"},
}
_CHOICE = {
    "message": {"content": RECEIPT["text"], "tool_calls": [{"function": _CALL}]},
    "logprobs": {"content": [{"logprob": -0.5}, {"logprob": -1.0}]},
    "receipt": RECEIPT,
    "finish_reason": "length",
}
REPLY = {"object": "chat.completion", "seed": 7, "choices": [_CHOICE]}
_CHUNK = {"object": "text_completion", "choices": [{"text": "\\", "receipt": RECEIPT}]}
_FORMATS = [{"tools": _TOOLS}, {"regex": "a+/"}, {"choice": ["a"]}, {"json_schema": "{}"}]
_LATER = {
    **{"grammar": 'root ::= "a"', "allowed_token_ids": [4, 5], "bad_words": ["b"]},
    **{"stop": ["<|end|>"], "skip_special_tokens": False, "include_stop_str_in_output": True},
    "thinking": {"style": "think", "phase": "before", "parsed": True, "budget": 1},
}

SEEDS = [
    json.dumps(RECEIPT | {"receipt_version": 2, "parameters": _PARAMETERS | _LATER}).encode(),
    *(json.dumps(RECEIPT | {"parameters": _PARAMETERS | it}).encode() for it in _FORMATS),
    *(json.dumps(it, indent=n).encode() for it in (REPLY, _CHUNK, [RECEIPT]) for n in (None, 1)),
    b'{"a": [\n{\n "b": "\n{\n "c": 1\n}\n[{}, {}]',
]
WORDS = [*inputs.JSON_WORDS, b'"receipt_version"', b'"acceptance"', b'"delta"', b"\n{\n", b"\n}\n"]


def check(data):
    text, chance = inputs.text_of(data), inputs.chance_of(data)
    lines = list(io.StringIO(text))
    records = list(split_records(lines))
    assert records == list(split_records(it for line in lines for it in inputs.cut(line, chance)))
    _check_claims(lines)

    # Whatever comes before them, receipts are found.
    whole = json.dumps({"receipt_version": 1, "a": [{}]}, indent=chance.choice([None, 2, "\t"]))
    *_, last = (it for it in split_records(io.StringIO(f"{text}\n{whole}\n{whole}")) if it.text)
    assert json.loads(last.text) == json.loads(whole)

    for record in records[:3]:
        try:
            value = parse_object(record.text, "")
        except RequestError:
            continue
        layout = {"indent": chance.choice([None, 0, 1, "\t"]), "ensure_ascii": False}
        again = split_records(io.StringIO(json.dumps([value, value], **layout)))
        assert [json.loads(it.text) for it in again] == [value, value]
        _check_claims([json.dumps(inputs.with_odd_value(value, chance))])


def _check_claims(lines):
    for claim in claims_in(lines):
        assert claim.problem or isinstance(claim.receipt, dict)
        if not claim.problem:
            _check_receipt(json.dumps(claim.receipt))


def _check_receipt(text):
    try:
        receipt, request = read_replay(text, "", _CATALOG)
    except RequestError as error:
        inputs.assert_is_one_harmless_line(error)
        return
    assert parse(json.loads(receipt.to_line())) == receipt
    (prompt,) = request.prompts
    assert 0 <= prompt.max_tokens <= MODEL.context_length - len(prompt.token_ids)
    tokens = (*prompt.token_ids, *request.recorded, *request.end_token_ids)
    assert all(0 <= token < MODEL.vocab_size for token in tokens)
