"""Finding the receipts in a file, however it is laid out or damaged."""

import json
import tracemalloc

import pytest

from seedspec_cli.replay import records
from seedspec_cli.replay.claims import read_claims

RECEIPT = {"receipt_version": 1, "a": {"b": [1, {}]}, "text": '{"\\{', "tool_calls": []}
REPLY = {"choices": [{"logprobs": {"content": []}, "receipt": RECEIPT}]}
INDENTS = [None, 1, 4, "\t"]


@pytest.fixture
def read(tmp_path):
    """Gives the places that are named, and the number of receipts that are found."""

    def run(text):
        (tmp_path / "receipts").write_bytes(text.encode())
        claims = list(read_claims(tmp_path / "receipts"))
        named = [it.place for it in claims if it.problem]
        assert all(it.receipt == RECEIPT for it in claims if not it.problem)
        return named, len(claims) - len(named)

    return run


@pytest.mark.parametrize("indent", INDENTS)
@pytest.mark.parametrize("between", ["\n", "\r\n", ""])
@pytest.mark.parametrize("next_indent", [None, 2])
def test_a_receipt_that_is_torn_anywhere_costs_no_other(read, indent, between, next_indent):
    torn = json.dumps(RECEIPT, indent=indent).replace("\n", between or "\n")
    whole = json.dumps(RECEIPT, indent=next_indent) + "\n"
    for end in range(1, len(torn)):
        assert read(torn[:end] + between + whole * 2) == (["line 1"], 2), torn[:end]


def test_a_reply_that_is_torn_anywhere_is_not_taken_for_its_receipt(read):
    whole = json.dumps(REPLY, indent=2)
    for end in range(1, len(whole)):
        assert read(f"{whole[:end]}\n{whole}") == (["line 1"], 1), whole[:end]


@pytest.mark.parametrize("indent", INDENTS)
def test_a_receipt_that_has_lost_its_start_is_named_once(read, indent):
    whole = json.dumps({**RECEIPT, "text": "a"}, indent=indent)
    for start in range(whole.index("version"), len(whole)):
        if not whole[start:].lstrip(", \t\n").startswith(("{", "[")):
            named, count = read(f"{whole[start:]}\n{json.dumps(RECEIPT, indent=indent)}")
            assert (len(named), count) == (1, 1), whole[start:]


def test_each_of_several_torn_receipts_is_named(read):
    lines = ['{"a": [', "{", '  "a":', "{", '  "a": [', "notes", json.dumps(RECEIPT), "notes", "{"]
    assert read("\n".join(lines)) == (["line 1", "line 2", "line 4", "line 8", "line 9"], 1)


@pytest.mark.parametrize("indent", [*INDENTS, 0])
def test_layouts_may_be_mixed(read, indent):
    texts = [json.dumps(it, indent=n) for it in (RECEIPT, REPLY) for n in (indent, None)]
    for between in ("\n", "", " ", ",\n", "\n\n\ufeff"):
        assert read(between.join(texts)) == ([], 4)
    assert read("\n".join(texts).replace("\n", "\n   ")) == ([], 4)


@pytest.mark.parametrize("indent", [*INDENTS, 0])
def test_an_array_is_read_item_by_item(read, indent):
    array = json.dumps([RECEIPT, REPLY], indent=indent)
    assert read(f"{array}\n{array}") == ([], 4)
    assert read(array[:-1]) == (["line 1"], 2)
    named, count = read(array[: array.index("logprobs")] + "\n" + json.dumps(RECEIPT))
    assert (len(named), count) == (1, 2)


def test_a_record_that_does_not_start_its_line_is_named_by_its_column(read):
    assert read("\n[{},  {}]") == (["line 2, column 2", "line 2, column 7"], 0)


def test_an_indented_reply_is_parsed_once(read, monkeypatch):
    loads, lengths = json.loads, []
    monkeypatch.setattr(
        json, "loads", lambda it, **more: lengths.append(len(it)) or loads(it, **more)
    )
    text = json.dumps({**REPLY, "usage": [{"a": 1}] * 200}, indent=2)
    assert read(text) == ([], 1)
    assert 0 < sum(lengths) <= len(text)


def test_an_array_on_one_line_is_not_held_in_memory(tmp_path):
    (path := tmp_path / "receipts").write_text(json.dumps([{**RECEIPT, "a": "a" * 9000}] * 300))
    tracemalloc.start()
    try:
        assert sum(not it.problem for it in read_claims(path)) == 300
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("value", ['"%s"' % ("a" * 200_000), "[" * 200 + "]" * 200], ids=len)
def test_a_record_past_a_limit_costs_no_other(read, monkeypatch, value):
    monkeypatch.setattr(records, "MAX_RECORD_LENGTH", 100_000)
    whole = json.dumps(RECEIPT)
    assert read(f'{whole[:-1]}, "b": {value}}}\n{whole}') == (["line 1"], 1)
