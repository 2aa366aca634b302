"""Files that users have stored, in each version of each format. They are never rewritten."""

import json
from pathlib import Path

import pytest

from seedspec_cli.batch.jobs import read_jobs
from seedspec_cli.batch.run import run_batch
from tests.golden.replies import PRETRAINED
from tests.support.services import Services
from tests.support.thinking import PARSED

pytestmark = pytest.mark.hub

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def clients():
    """One gateway as it comes, and one that parses thinking, with the template beside this file."""
    with Services() as services:
        verifier, template = services.verifier(PRETRAINED), (HERE / "thinking.jinja").read_text()
        yield [
            services.gateway(PRETRAINED, verifier).client,
            services.gateway(PRETRAINED, verifier, settings=PARSED, template=template).client,
        ]


@pytest.fixture
def client(clients):
    return clients[0]


@pytest.mark.parametrize(
    ("name", "count"), [("receipts-1", 5), ("long-receipts-1", 4), ("receipts-2", 4)]
)
def test_receipts_are_proved(clients, name, count):
    client, lines = clients[name == "receipts-2"], (HERE / f"{name}.jsonl").read_text().splitlines()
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


def test_a_batch_of_version_2_resumes_to_the_same_bytes(clients, tmp_path):
    whole, output = (HERE / "batch-2.jsonl").read_bytes(), tmp_path / "output"
    output.write_bytes(whole.splitlines(keepends=True)[0])
    jobs = read_jobs(HERE / "thinking-batch-input.jsonl", {"max_tokens": 12}, None)
    run_batch(clients[1], jobs, output, None, 2)
    assert output.read_bytes() == whole
