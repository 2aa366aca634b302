"""The response to a POST that generates nothing."""

from fastapi import Request, Response

from gateway.core import Gateway
from gateway.fronts.http.bodies import Body
from gateway.fronts.http.encoding import encode_in_parts
from gateway.fronts.http.routes import Query


async def answer(gateway: Gateway, request: Request, query: Query) -> Response:
    """Checks the key, reads the body within the limits, and answers it on another thread."""
    gateway.keys.check(query.open(request))

    def work() -> bytes:  # in parts, between which the event loop can take the GIL
        return b"".join(encode_in_parts(query.answer(gateway, body.parse())))

    admission = gateway.admission
    with admission.in_progress(), admission.input.share() as share, Body() as body:
        await body.read(request, gateway.config.requests.max_request_bytes, share)
        with request.state.connection.answering():
            return Response(await gateway.off_loop(work, len(body)), media_type="application/json")
