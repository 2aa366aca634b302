"""/metrics and the log, against what the clients got."""

import json
import logging

import pytest

from seedspec import InvalidRequestError
from seedspec_cli import logs
from tests.support.cluster import metric
from tests.support.services import ask, draft_counts, together, wait_until


def test_metrics_add_up_to_the_replies(services, target, draft):
    verifier = services.verifier(target, kv_cache_tokens=256)
    front = services.gateway(target, verifier, services.drafter(draft), 3, http=True)
    replies = front.client.generate_many(["Hello world"], seed=0, n=6, max_tokens=120)
    replies += together(
        front.client, [ask([{"role": "user", "content": "Hi"}], seed=0, max_tokens=1)]
    )
    with pytest.raises(InvalidRequestError):
        front.client.generate("Hello", top_p=2)

    def read(name, **labels):
        return metric(front.url, name, **labels)

    requests = "gen_ai_server_request_duration_seconds_count"
    assert read(requests, gen_ai_operation_name="chat", gen_ai_provider_name="seedspec") == 1
    assert [read(requests, error_type=kind) for kind in ("", "INVALID_ARGUMENT")] == [2, 1]
    assert read("gen_ai_server_time_to_first_token_seconds_count") == 7
    assert read("gen_ai_server_time_per_output_token_seconds_count") == 6
    assert read("seedspec_tokens_total", kind="output") == 6 * 120 + 1
    accepted = [read("seedspec_drafts_accepted_total", position=n) for n in "1234"]
    judged = [read("seedspec_drafts_judged_total", position=n) for n in "123"]
    assert sum(accepted) == draft_counts(replies)[0]
    assert judged[0] > accepted[0] >= judged[1] > accepted[1] >= judged[2] > accepted[2]
    assert accepted[2] > accepted[3] == 0
    assert read("seedspec_preemptions_total") > 0
    assert read("seedspec_batch_size_sum") > read("seedspec_batch_size_count") > 0
    assert read("seedspec_worker_kv_pages", role="verifier") == 16
    wait_until(lambda: read("seedspec_worker_sequences") == 0)


@pytest.mark.parametrize("asked", [False, True])
def test_a_prompt_is_logged_only_if_asked_for_and_forges_no_line(services, target, caplog, asked):
    caplog.set_level(logging.INFO, "gateway.observing")
    prompt = 'secret\n12:00:00 gateway ERROR " status=FORGED \x1b[31m\u2028'
    services.serve(target, settings={"record_prompts": asked}).client.generate(
        prompt, seed=7, max_tokens=2
    )
    (record,) = (record for record in caplog.records if record.name.startswith("gateway.observing"))
    text, structured = (style("gateway").format(record) for style in (logs._Text, logs._Json))
    assert text.isprintable()
    assert structured.isprintable()
    assert ("secret" in text) == asked
    event = json.loads(structured)
    assert (event["status"], event["seed"], event["output_tokens"]) == ("OK", 7, 2)
    assert event.get("prompts") == ([prompt] if asked else None)
