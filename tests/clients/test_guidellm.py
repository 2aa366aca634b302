import json

import pytest

from tests.clients.harness import recipe


@pytest.mark.parametrize("route", ["", ",request_format=/v1/completions"])
def test_every_request_is_measured(environment, smollm2, tmp_path, route):
    environment("guidellm").shell(recipe("guidellm", smollm2 + route))
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"]) == (8, [])
    for request in requests["successful"]:
        assert (request["output_tokens"], request["prompt_tokens"] >= 64) == (16, True)
        assert 0 < request["time_to_first_token_ms"] < 1000 * request["request_latency"]
