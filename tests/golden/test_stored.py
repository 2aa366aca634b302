"""Files that users have stored, in each version of each format. They are never rewritten."""

import json
from pathlib import Path

import pytest

from seedspec_cli.batch.jobs import read_jobs
from seedspec_cli.batch.run import run_batch
from tests.golden.replies import PRETRAINED
from tests.support.services import Services

pytestmark = pytest.mark.hub

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def client():
    with Services() as services:
        yield services.serve(PRETRAINED).client


@pytest.mark.parametrize(("prefix", "count"), [("", 5), ("long-", 4)])
def test_receipts_of_version_1_are_proved(client, prefix, count):
    lines = (HERE / f"{prefix}receipts-1.jsonl").read_text().splitlines()
    audits = [(audit.finding, audit.proved_tokens) for audit in map(client.replay, lines)]
    assert audits == [("", len(json.loads(line)["token_ids"])) for line in lines]
    assert len(audits) == count


@pytest.mark.parametrize(("prefix", "num_stored"), [("", 1), ("", 4), ("long-", 1)])
def test_a_batch_of_version_1_resumes_to_the_same_bytes(client, tmp_path, prefix, num_stored):
    whole, output = (HERE / f"{prefix}batch-1.jsonl").read_bytes(), tmp_path / "output"
    output.write_bytes(b"".join(whole.splitlines(keepends=True)[:num_stored]))
    jobs = read_jobs(HERE / f"{prefix}batch-input.jsonl", {"max_tokens": 8}, None)
    run_batch(client, jobs, output, None, 2)
    assert output.read_bytes() == whole
