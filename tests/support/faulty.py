"""A toy OpenAI-compatible server that is sound, but for the one fault that it is given."""

import json
import random
import threading
import time
from contextlib import AbstractContextManager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = [f" word{index}" for index in range(40)]
FORK = 5  # the token at which a fault takes the runner-up
GAP = 0.25  # by which that is less likely
DRIFT = 2**-20
_NEED_COMPANY = {"load", "drift", "neighbours", "9441", "crashes", "refuses", "drops logprobs"}


class FaultyServer(AbstractContextManager):
    """`lacks` are the request fields and routes that it refuses, and `omits` the reply fields."""

    def __init__(self, fault=None, lacks=(), omits=(), owner=None):
        self.fault, self.lacks, self.omits, self.owner = fault, lacks, omits, owner
        self.running, self.seen, self.keys, self.count = [], set(), set(), 0
        self._lock = threading.Lock()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.toy = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def generate(self, body, prompt):
        """Its tokens, as (text, logprob, top), its seed, and whether the prompt was cached."""
        beside = []
        with self._lock:
            for other, theirs in self.running:
                beside.append(other)
                theirs.append(body)
            self.running.append(entry := (body, beside))
            self.count += 1
            cached, count = prompt in self.seen, self.count
            self.seen.add(prompt)
        if self.fault in _NEED_COMPANY:
            time.sleep(0.1)  # for neighbours to arrive
        with self._lock:
            self.running = [each for each in self.running if each is not entry]

        seed = body.get("seed", 1000 + count)
        used = {"ignores seeds": 0, "32-bit seeds": seed % 2**32}.get(self.fault, seed)
        used += self.fault == "reports another seed" and "seed" not in body
        is_mixed = "seed" not in body and any("seed" in other for other in beside)
        forks = {
            "unrepeatable": count % 2,
            "load": beside,
            "neighbours": "seed" in body and any("top_p" in other for other in beside),
            "cache": cached,
            "streaming": body.get("stream"),
            "speculation": True,
        }.get(self.fault)
        rng = random.Random(f"{prompt} {used if body['temperature'] else ''}")
        tokens = []
        for position in range(body["max_tokens"]):
            first, second = rng.sample(WORDS, 2)
            top = {first: -1.0 - DRIFT * bool(self.fault == "drift" and beside), second: -1.0 - GAP}
            text = second if forks and position == FORK else first
            if self.fault == "degenerate" or (self.fault == "9441" and is_mixed):
                text, top = "!", {"!": -1.0}
            tokens.append((text, float("nan") if self.fault == "NaN" else top[text], top))
        if self.fault in ("crashes", "refuses") and beside:
            raise RuntimeError(500 if self.fault == "crashes" else 400)
        if self.fault == "limits its rate" and count % 3 == 2:
            raise RuntimeError(429)
        if self.fault == "drops logprobs" and beside:
            del body["logprobs"]
        return [] if self.fault == "silent" else tokens, seed, cached


class _Http(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self._send(200, {"data": [{"id": "toy", "owned_by": self.server.toy.owner}]})

    def do_POST(self):
        toy, is_chat = self.server.toy, "chat" in self.path
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        toy.keys.add(self.headers["authorization"])
        if lacking := {*body, "chat" if is_chat else "completions"} & set(toy.lacks):
            return self._send(400, {"error": {"message": f"no {min(lacking)} here\x1b[2J"}})
        prompt = body["messages"][0]["content"] if is_chat else body["prompt"]
        try:
            tokens, seed, cached = toy.generate(body, prompt)
        except RuntimeError as error:
            return self._send(*error.args, {"error": {"message": "not now"}})

        def response(part, wrapper):
            text = "".join(token[0] for token in part)
            choice = {wrapper: {"content": text}} if is_chat else {"text": text}
            is_cut = body.get("stream") and toy.fault == "streams have no end"
            choice["finish_reason"] = None if is_cut else "length"
            is_bare = body.get("stream") and "streamed logprobs" in toy.omits
            if part and body.get("logprobs") and not (is_bare or "logprobs" in toy.omits):
                choice["logprobs"] = _logprobs(part, is_chat)
            usage = {"prompt_tokens_details": {"cached_tokens": 16 * cached}}
            whole = {"choices": [choice], "seed": seed, "usage": usage}
            return {name: value for name, value in whole.items() if name not in toy.omits}

        if not body.get("stream"):
            return self._send(200, response(tokens, "message"))
        events = [json.dumps(response([token], "delta")) for token in tokens]
        return self._send(
            200, "".join(f"data: {each}\n\n" for each in ["", *events, "{}", "[DONE]"])
        )

    def _send(self, status, body):
        is_stream = isinstance(body, str)
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if is_stream else "application/json")
        self.send_header("retry-after", "0")
        self.end_headers()
        self.wfile.write((body if is_stream else json.dumps(body)).encode())


def _logprobs(tokens, is_chat):
    if not is_chat:
        return dict(
            zip(
                ("tokens", "token_logprobs", "top_logprobs"), zip(*tokens, strict=True), strict=True
            )
        )

    def entry(text, logprob):
        return {"token": text, "logprob": logprob}

    return {
        "content": [
            {**entry(text, logprob), "top_logprobs": [entry(*each) for each in top.items()]}
            for text, logprob, top in tokens
        ]
    }
