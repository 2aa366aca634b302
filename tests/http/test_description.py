"""What the server says of its own routes."""

import importlib.metadata

import jsonschema
import pytest

from tests.support.http import CHAT, COMPLETIONS, GENERATE


@pytest.fixture
def document(http):
    return http.call("GET", "/openapi.json")[1]


def test_version(http, document):
    version = importlib.metadata.version("seedspec")
    assert http.call("GET", "/version") == (200, {"version": version})
    assert document["info"]["version"] == version


def test_a_404_lists_the_routes(http, document):
    status, body = http.call("GET", "/v1/nothing")
    listed = body["error"]["message"].partition("the routes are ")[2].split(", ")
    described = [f"{it.upper()} {path}" for path, each in document["paths"].items() for it in each]
    assert (status, sorted(listed)) == (404, sorted(described))
    assert {f"POST {CHAT}", "POST /tokenize", "GET /v1/models/{name}"} < set(listed)


@pytest.mark.parametrize(
    ("method", "path", "status", "kind"),
    [
        ("POST", "/v1/responses/input_tokens", 405, None),
        ("POST", "/v1/messages/batches", 404, "error"),
        ("GET", "/v1/messages", 405, "error"),
    ],
)
def test_what_an_api_lacks_is_refused_in_its_shape_with_the_routes(
    http, method, path, status, kind
):
    got, body = http.call(method, path)
    assert (got, body.get("type")) == (status, kind)
    assert f"POST {CHAT}" in body["error"]["message"]
    assert body["error"]["type"] in ("invalid_request_error", "not_found_error")


def test_the_bodies_are_described_as_they_are_checked(http, document):
    def is_described(path, body):
        content = document["paths"][path]["post"]["requestBody"]["content"]
        schema = {**content["application/json"]["schema"], "components": document["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(body)

    posts = [it["post"] for it in document["paths"].values() if "post" in it]
    assert all("requestBody" in it or "501" in it["responses"] for it in posts)
    message = {"role": "user", "content": [{"type": "text", "text": "a"}], "id": "m"}
    for path, body, is_valid in [
        (COMPLETIONS, {"prompt": [[1]], "top_p": 0.5, "user": "a", "suffix": ""}, True),
        (COMPLETIONS, {"prompt": "a", "skip_special_tokens": False}, True),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, False),
        (COMPLETIONS, {"prompt": "a", "top_p": 2}, False),
        (COMPLETIONS, {"prompt": "a", "temprature": 1}, False),
        (COMPLETIONS, {}, False),
        (CHAT, {"messages": [message], "max_tokens": 1, "seed": 2**63 - 1}, True),
        (CHAT, {"messages": [{**message, "role": "pirate"}]}, False),
        ("/tokenize", {"messages": [message]}, True),
        ("/detokenize", {"tokens": ["a"]}, False),
        (GENERATE, {"token_ids": [1], "sampling_params": {"max_tokens": 1, "top_k": 2}}, True),
        (GENERATE, {"token_ids": [1], "sampling_params": {"top_p": 2}}, False),
    ]:
        assert is_described(path, body) == (http.call("POST", path, body)[0] == 200) == is_valid
