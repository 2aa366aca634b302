"""What an `LLM` does, on one that the tests share."""

import os
import signal
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from seedspec import LLM, Client, InvalidRequestError, RequestError, SeedspecError
from seedspec.errors import StartupError
from tests.support import adapters, models
from tests.support.combinations import case
from tests.support.services import bits, wait_until
from tests.support.tokenizers import ids

CHAT = [{"role": "user", "content": "Hello"}]
QUEUE = 12


@pytest.fixture(scope="module")
def llm(target, tmp_path_factory):
    adapter = adapters.save(models.llama(), tmp_path_factory.mktemp("adapter"))
    flags = {"threads": 1, "kv_cache_tokens": 8192, "max_queue": QUEUE, "no_overlap": False}
    with LLM(Path(target), lora_modules={"tuned": adapter}, **flags) as started:
        yield started
        processes = [psutil.Process(pid) for pid in started.pids.values()]
    assert len(processes) == 3
    assert not any(process.is_running() for process in processes)
    started.close()
    with pytest.raises(SeedspecError, match="is closed"):
        started.generate(["Hello"])


def test_more_prompts_than_the_queue_holds_come_back_in_order(llm, plain, capfd):
    prompts = ["Hello", CHAT, *([10 + index] * (1 + index % 3) for index in range(QUEUE))]
    replies = llm.generate(iter(prompts), seed=5, n=2, max_tokens=4, logprobs=0)
    alone = plain.generate_many(prompts, seed=5, n=2, max_tokens=4, logprobs=0)
    assert list(map(bits, replies)) == list(map(bits, alone))
    assert f"{len(prompts)}/{len(prompts)}" in capfd.readouterr().err


def test_each_prompt_may_have_its_own_seed(llm, plain, capfd):
    replies = llm.generate(["Hello"] * 3, seeds=range(3), max_tokens=6, progress=False)
    alone = [plain.generate("Hello", seed=seed, max_tokens=6) for seed in range(3)]
    assert [it.token_ids for it in replies] == [it.token_ids for it in alone]
    assert llm.generate([]) == []
    assert capfd.readouterr() == ("", "")


def test_scores_are_the_logprobs_that_generation_gave(llm):
    prompts = ["Hello world", CHAT, [7]]
    for model in (None, "tuned"):
        replies = llm.generate(prompts, model=model, seed=1, max_tokens=5, logprobs=2)
        scores = llm.score(prompts, [it.token_ids for it in replies], model=model, top=2)
        assert scores == [it.logprobs for it in replies]
    as_text, empty = llm.score([[7, 8], [7]], [" the pizza", ""])
    assert [it.token_id for it in as_text] == ids(" the pizza")
    assert empty == ()
    assert llm.score([[7, 8, *ids(" the pizza")]])[0][1:] == as_text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda it: it.generate("Hello"), "prompts: must be a list, not one str"),
        (lambda it: it.generate({"input_ids": [[5]]}), "prompts: must be a list, not one dict"),
        (lambda it: it.generate(CHAT), "prompts: .* not one chat"),
        (lambda it: it.score([5, 6]), "prompts: .* not one list of ids"),
        (lambda it: it.generate(["a", "a"], seeds=[1, 2**63]), r"seeds\[1\]: "),
        (lambda it: it.generate(["a", [10**6]], max_tokens=1), r"prompts\[1\]"),
        (lambda it: it.generate(["a"], seeds=[1, 2]), "seeds: has 2 items, for 1 prompts"),
        (lambda it: it.generate(["a"], seeds=[1], seed=1), "cannot be combined"),
        (lambda it: it.generate(["a"], n=0), "n: must be"),
        (lambda it: it.generate(["a"], n="2"), "n: "),
        (lambda it: it.generate(["a"], temprature=0), "temprature"),
        (lambda it: it.score(["a"], "b"), "completions: must be a list"),
        (lambda it: it.score(["a", "a"], [[5], [10**6]]), r"^prompts\[1\] \+ completions\[1\]: "),
        (lambda it: it.score(["a"], top=None), "^top: "),
        (lambda it: it.score(["a"], top=1000), "^top: "),
        (lambda it: it.update_weights("a", weight_version=3), "weight_version: .* not int"),
        (lambda it: it.update_draft_weights(None), "path: must be text, not NoneType"),
        (lambda it: it.load_adapter(Path("a"), "b"), "name: must be text"),
        (lambda it: it.unload_adapter("\udcff"), "name: .*UTF-8"),
        (lambda it: it.update_weights("~no-such-user/a"), "path: .*~no-such-user"),
        (lambda it: it.score(["a"], [5]), r"completions\[0\]"),
    ],
)
def test_a_bad_argument_is_named(llm, call, message):
    with pytest.raises(InvalidRequestError, match=message):
        call(llm)


def test_updates_take_paths_as_the_caller_sees_them(llm, target, draft, tmp_path, monkeypatch):
    before = llm.client.model().fingerprint
    monkeypatch.chdir(Path(draft).parent)
    updated = llm.update_weights(Path(draft).name).fingerprint
    assert llm.generate(["a"], max_tokens=1)[0].fingerprint == updated != before
    assert llm.update_weights(target).fingerprint == before

    monkeypatch.setenv("HOME", str(tmp_path))
    adapters.save(models.llama(), tmp_path / "new", seed=1)
    loaded = llm.load_adapter("new", "~/new").fingerprint
    assert llm.generate(["a"], model="new", max_tokens=1)[0].fingerprint == loaded
    llm.unload_adapter("new")
    with pytest.raises(RequestError, match="there is no drafter"):
        llm.update_draft_weights(draft)


def test_other_users_cannot_drive_it(llm):
    with Client(llm.address) as stranger, pytest.raises(RequestError, match="API key"):
        stranger.generate("a", max_tokens=1)
    with Client(llm.address, api_key=llm.api_key) as user:
        assert user.model() == llm.client.model()
        with pytest.raises(RequestError, match="admin key"):
            user.pause()
    with pytest.raises(urllib.error.HTTPError, match="401") as raised:
        urllib.request.urlopen(f"{llm.url}/v1/models")
    raised.value.close()
    for pid in llm.pids.values():
        line = " ".join(psutil.Process(pid).cmdline())
        assert llm.api_key not in line
        assert llm.admin_key not in line


def test_an_interrupted_call_leaves_no_request_behind(llm):
    def is_full():
        try:
            llm.client.generate("a", max_tokens=1, timeout=0.1)
        except RequestError as error:
            return "queue is full" in str(error)
        return False

    def interrupt():
        wait_until(is_full)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    llm.pause()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor() as threads:
            threads.submit(interrupt)
            with pytest.raises(KeyboardInterrupt):
                llm.generate(["a"] * 2 * QUEUE, max_tokens=1)
        wait_until(lambda: not is_full())
        assert llm.is_paused()
    finally:
        signal.signal(signal.SIGINT, handler)
        llm.resume()


@pytest.mark.large
@pytest.mark.parametrize("service", ["verify", "gateway"])
def test_a_killed_service_costs_no_reply(llm, service):
    before = llm.generate(["Hello"], seed=1, max_tokens=8)[0].token_ids
    os.kill(killed := llm.pids[service], signal.SIGKILL)
    assert llm.generate(["Hello"], seed=1, max_tokens=8)[0].token_ids == before
    assert llm.pids[service] != killed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        case({"threads": 0}, "--threads", is_usual=True),
        case({"tls_cert": "a.pem"}, "takes no tls_cert", is_usual=True),
        case({"api_key": "a b"}, "printable", is_usual=True),
        case({"max_model_length": 9}, "no flag --max-model-length", is_usual=False),
        case({"enable_prefix_caching": False}, "enable_prefix_caching=False", is_usual=False),
        case({"draft": "/no/such/folder"}, "not a folder", is_usual=False),
        case({"max_model_len": 10**9}, "max-model-len", is_usual=False),
    ],
)
def test_a_failed_start_raises_its_cause(target, flags, cause, capfd):
    before = psutil.Process().children(recursive=True)
    with pytest.raises(StartupError, match=cause):
        LLM(target, **flags)
    assert psutil.Process().children(recursive=True) == before
    assert capfd.readouterr() == ("", "")
