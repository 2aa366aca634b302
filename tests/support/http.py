"""The HTTP front as bytes on the wire, with no client library to smooth things over."""

import json
from contextlib import closing
from http.client import HTTPConnection

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GENERATE = "/inference/v1/generate"


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


class Http:
    def __init__(self, url):
        self._address = url.removeprefix("http://")

    def send(self, method, path, body=None, **headers):
        """Returns the connection, with the response yet to be read."""
        connection = HTTPConnection(self._address, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, data, {"content-type": "application/json", **headers})
        return connection

    def call(self, method, path, body=None, **headers):
        with closing(self.send(method, path, body, **headers)) as connection:
            response = connection.getresponse()
            assert response.getheader("content-type") == "application/json"
            return response.status, strict_json(response.read())

    def post(self, path, **body):
        status, reply = self.call("POST", path, body)
        assert status == 200, reply
        return reply

    def stream(self, path, **body):
        with closing(self.send("POST", path, {**body, "stream": True})) as connection:
            response = connection.getresponse()
            assert response.getheader("content-type").startswith("text/event-stream")
            *events, done, rest = response.read().decode("ascii").split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        assert all(event.startswith("data: ") for event in events)
        return [strict_json(event.removeprefix("data: ")) for event in events]
