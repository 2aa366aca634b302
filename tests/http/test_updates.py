"""The routes that update and pause a server."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gateway.config import ReplySettings, RequestLimits
from gateway.fronts.http.admin_api.commands import COMMANDS, NCCL_ROUTES
from seedspec import RequestError
from tests.policies.support import Underway, _holding_new_sequences, answer, gateway
from tests.support.http import CHAT, COMPLETIONS, GENERATE, Http
from tests.support.services import Services, wait_until

FROM_DISK, LOAD = "/update_weights_from_disk", "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"
TURNS = [{"role": "user", "content": "a"}]
GENERATING = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 30},
    CHAT: {"messages": TURNS, "max_tokens": 30},
    "/v1/responses": {"input": "a", "max_output_tokens": 30},
    "/v1/messages": {"messages": TURNS, "max_tokens": 30},
    GENERATE: {"token_ids": [5], "sampling_params": {"max_tokens": 30}},
}
TOKENISING = {
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
    "/v1/messages/count_tokens": {"messages": TURNS},
}


@pytest.fixture(scope="module")
def workers(shelf):
    with Services().allow_updates(shelf.root) as services:
        yield services.verifier(shelf.base(0)), services.drafter(shelf.base(2))


@pytest.fixture(scope="module")
def live(shelf, workers):
    """A gateway that the tests share. None depends on which weights the last has left it."""
    with Services().allow_updates(shelf.root) as services:
        yield gateway(services, shelf, *workers)


@pytest.fixture
def http(live):
    yield Http(live.url)
    live.client.resume()


def text_of(http, path, **body):
    with closing(http.send("POST", path, body)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def listed(http):
    return {it["id"]: it for it in http.call("GET", "/v1/models")[1]["data"]}


def test_both_spellings_give_the_bits_of_a_fresh_server(http, live, shelf):
    options = {"load_format": None, "flush_cache": True, "is_async": False, "weight_version": "7"}
    updated = http.post(FROM_DISK, model_path=shelf.base(1), **options)
    assert updated == {
        "success": True,
        "message": "The weights were updated.",
        "num_paused_requests": 0,
        "system_fingerprint": live.client.model().fingerprint,
        "weight_version": "7",
    }
    assert answer(live.client) == shelf.fresh(shelf.base(1))
    assert listed(http)["base"]["weight_version"] == "7"
    assert http.post("/update_weights", weight_dir=shelf.base(0))["status"] == "ok"
    assert answer(live.client) == shelf.fresh(shelf.base(0))


def test_the_selector_updates_the_drafter_alone(http, live, shelf, workers):
    before = live.client.model()
    assert http.post(FROM_DISK, model_path=shelf.base(1), selector="draft")["success"]
    assert (live.client.model(), workers[1].engine.info.draft_version > 0) == (before, True)


def test_an_update_may_abort_replies_or_leave_them_paused(http, live, shelf):
    http.post(FROM_DISK, model_path=shelf.base(0))
    expected, kept = answer(live.client), Underway(live)
    assert http.call("POST", FROM_DISK, {"model_path": "absent", "keep_pause": True})[0] == 400
    assert not live.client.is_paused()
    assert http.post(FROM_DISK, model_path=shelf.base(1), keep_pause=True)["num_paused_requests"]
    assert http.call("GET", "/is_paused") == (200, {"is_paused": True})
    assert http.call("POST", "/resume") == (200, {"status": "resumed"})
    assert kept.finish() == expected

    aborted = Underway(live)
    http.post(FROM_DISK, model_path=shelf.base(0), abort_all_requests=True)
    with pytest.raises(RequestError, match="aborted by an update"):
        aborted.finish()


def test_every_route_takes_an_adapter_on_any_gateway(http, live, shelf, workers, services):
    other = Http(gateway(services, shelf, workers[0]).url)
    named = {"lora_name": "tuned", "lora_path": shelf.adapter(1)}
    assert text_of(http, LOAD, **named) == (
        200,
        "Success: LoRA adapter 'tuned' added successfully.",
    )
    answers = [other.post(path, model="tuned", **it) for path, it in TOKENISING.items()]
    answers += [other.post(path, model="tuned", **it) for path, it in GENERATING.items()]
    answers.append(other.call("GET", "/tokenizer_info?model=tuned")[1])
    base, tuned = listed(other).values()
    assert (base["parent"], tuned["parent"]) == (None, "base")
    assert tuned["system_fingerprint"] != base["system_fingerprint"]
    assert {(it["model"], it["system_fingerprint"]) for it in answers} == {
        ("tuned", tuned["system_fingerprint"])
    }

    named["lora_path"] = shelf.adapter(2)
    assert http.call("POST", LOAD, named)[1]["error"]["param"] == "lora_name"
    replaced = http.post("/load_lora_adapter", **named)["system_fingerprint"]
    assert listed(http)["tuned"]["system_fingerprint"] == replaced != tuned["system_fingerprint"]
    assert text_of(http, LOAD, **named, load_inplace=True)[0] == 200

    assert text_of(http, UNLOAD, lora_name="tuned")[0] == 200
    assert other.call("POST", "/tokenize", {"prompt": "a", "model": "tuned"})[0] == 404
    status, refusal = http.call("POST", UNLOAD, {"lora_name": "tuned"})
    assert (status, refusal["error"]["message"][:10]) == (404, "lora_name:")


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (FROM_DISK, {}, "model_path"),
        (FROM_DISK, {"model_path": "absent"}, "model_path"),
        (FROM_DISK, {"model_path": "../outside", "selector": "draft"}, "model_path"),
        (FROM_DISK, {"model_path": "a", "load_format": "dummy"}, "load_format"),
        (FROM_DISK, {"model_path": "a", "is_async": True}, "is_async"),
        (FROM_DISK, {"model_path": "a", "manifest": {"a": 1}}, "manifest"),
        (FROM_DISK, {"model_path": "a", "selector": "all"}, "selector"),
        (FROM_DISK, {"model_path": "a", "weight_version": "\n"}, "weight_version"),
        (
            FROM_DISK,
            {"model_path": "", "selector": "draft", "weight_version": "1"},
            "weight_version",
        ),
        ("/update_weights", {"weight_dir": "absent"}, "weight_dir"),
        ("/update_weights", {"update_info": {"names": []}}, "update_info"),
        (LOAD, {"lora_name": "a", "lora_path": "absent"}, "lora_path"),
        ("/load_lora_adapter", {"lora_name": "base", "lora_path": "a"}, "lora_name"),
        ("/pause?mode=retract", None, "mode"),
        ("/pause?clear_cache=perhaps", None, "clear_cache"),
        ("/pause?mdoe=keep", None, "mdoe"),
        ("/pause", {"mode": "keep"}, "mode"),
    ],
)
def test_a_refusal_names_the_bodys_own_field_and_changes_nothing(http, live, path, body, field):
    before = listed(http)
    status, refusal = http.call("POST", path, body)
    assert (status, refusal["error"]["param"]) == (400, field)
    if path == FROM_DISK:
        assert (refusal["success"], refusal["message"].partition(":")[0]) == (False, field)
    assert (listed(http), live.client.is_paused()) == (before, False)


def test_a_long_body_is_refused(http):
    assert http.call("POST", FROM_DISK, {"model_path": "a" * 70_000})[0] == 413


def test_an_option_in_the_body_is_pointed_to_the_query(http):
    _, refusal = http.call("POST", "/pause", {"mode": "keep"})
    assert refusal["error"]["message"] == "mode: goes in the query string, as in /pause?mode=..."


def test_by_default_a_pause_aborts_the_replies_of_every_dialect(http, live):
    asked = [
        (path, it | {"stream": way}) for path, it in GENERATING.items() for way in (False, True)
    ]
    with ThreadPoolExecutor(len(asked)) as pool, _holding_new_sequences(lambda _: True):
        replies = [pool.submit(text_of, http, path, **body) for path, body in asked]
        wait_until(lambda: len(list(live.gateway._router)) == len(asked))
        assert http.call("POST", "/pause") == (200, {"status": "paused"})
    for (path, body), reply in zip(asked, replies, strict=True):
        status, text = reply.result()
        error = json.loads(text.rpartition("data: ")[2])["error"]
        assert (status, "aborted by a pause" in error["message"]) == (
            200 if body["stream"] else 503,
            True,
        )
        assert path == "/v1/messages" or error["code"] == "aborted"


def test_the_prefix_cache_is_cleared_unless_a_pause_says_not_to(http):
    def num_cached():
        usage = http.post(COMPLETIONS, prompt=list(range(60, 100)), max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    num_cached()
    for path, is_cleared in [
        ("/pause?mode=keep&clear_cache=false", False),
        ("/pause?mode=wait", True),
        ("/reset_prefix_cache?reset_running_requests=true", True),
    ]:
        http.post(path)
        http.post("/resume")
        assert (num_cached() == 0) == is_cleared


def test_requests_that_fill_the_connections_cannot_keep_a_pause_from_ending(
    services, shelf, workers
):
    limits = {"requests": RequestLimits(max_connections=6)}
    front = gateway(services.allow_updates(shelf.root), shelf, workers[0], settings=limits)
    http = Http(front.url)
    http.post("/pause?mode=keep")
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(http.post, COMPLETIONS, prompt="a") for _ in range(4)]
        wait_until(lambda: front.gateway.admission._replies == 4)
        try:
            assert http.call("POST", COMPLETIONS, {"prompt": "a"})[0] == 429
            http.post("/resume")
        finally:
            front.client.resume()
    assert all(reply.result()["choices"] for reply in replies)


@pytest.mark.parametrize("path", [it.path for it in COMMANDS])
def test_they_are_off_by_default_and_closed_to_web_pages(http, front, live, path):
    status, refusal = Http(front.url).call("POST", path, b"{")
    assert (status, "--allow-updates" in refusal["error"]["message"]) == (400, True)
    for origin in ("https://example.com", live.url, "null"):
        assert http.call("POST", path, origin=origin)[0] == 403
    assert not live.client.is_paused()


def test_the_admin_key_is_checked_before_the_body_and_is_never_shown(services, shelf):
    services.allow_updates(shelf.root, "admin-secret")
    settings = {"api_keys": ["user-secret"], "replies": ReplySettings(logprobs_mode="sampled")}
    http = Http(gateway(services, shelf, services.verifier(shelf.base(0)), settings=settings).url)
    user, admin = ({"authorization": f"Bearer {it}-secret"} for it in ("user", "admin"))
    for command in COMMANDS:  # the body is never sent
        assert http.call("POST", command.path, **user, **{"content-length": "9"})[0] == 401
    assert http.call("POST", "/resume", origin="https://example.com", **admin)[0] == 200
    assert [http.call("GET", it)[0] for it in ("/is_paused", "/server_info")] == [401, 401]
    info = http.call("GET", "/server_info?config_format=json", **user)[1]
    assert ("secret" in json.dumps(info), info["allows_updates"]) == (False, True)
    assert info["vllm_config"]["model_config"]["logprobs_mode"] == "processed_logprobs"


def test_what_trl_reads_of_the_server(http, live):
    config = http.call("GET", "/vllm/server_info?config_format=json")[1]["vllm_config"]
    assert config["model_config"] == {
        "served_model_name": "base",
        "dtype": "torch.bfloat16",
        "max_model_len": live.client.model().context_length,
        "logprobs_mode": "raw_logprobs",
        "return_sampling_mask": True,
    }
    assert config["lora_config"] == {"max_lora_rank": 512, "max_loras": 256}
    assert config["parallel_config"]["data_parallel_size"] == 1
    versions = http.call("GET", "/vllm/version")[1]
    assert versions["seedspec_version"] == http.call("GET", "/version")[1]["version"]
    assert tuple(map(int, versions["version"].split("."))) >= (0, 28)
    paths = http.call("GET", "/vllm/openapi.json")[1]["paths"]
    assert {GENERATE, "/is_paused", *(it.path for it in COMMANDS)} < paths.keys()
    defaults = {it["name"]: it["schema"]["default"] for it in paths["/pause"]["post"]["parameters"]}
    assert defaults == {"mode": "abort", "clear_cache": True}
    for path in NCCL_ROUTES:
        status, refusal = http.call("POST", path, {"init_info": {}})
        assert (status, FROM_DISK in refusal["error"]["message"]) == (501, True)
