"""One request, watched from its arrival to its end: its spans, its timings and its log line.

No span is ever made current, since rounds interleave many requests. A failure is recorded by its
status alone, because its message may quote the user.
"""

import json
import logging
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import replace

from opentelemetry import trace
from opentelemetry.util.types import Attributes

from gateway.observing.metrics import Metrics
from gateway.validation.request import ValidRequest
from seedspec.transport.tracing import context_of, log_fields, traceparent_of, tracer
from seedspec.types import Completion, FinishReason, Usage

logger = logging.getLogger(__name__)

_PROVIDER = "seedspec"
_FIELD_NAME = re.compile(r"\w{0,40}(\.\w{1,40}\b|\[\d+\])*", re.ASCII)
ID_HEADER = "x-request-id"


def new_request_id(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


class RequestWatch:
    def __init__(
        self,
        request_id: str,
        headers: Mapping[str, str],
        model: str,
        metrics: Metrics,
        record_prompts: bool,
    ) -> None:
        self.metrics = metrics
        self.started_at = time.monotonic()
        self.span = tracer.start_span("request", context_of(headers), trace.SpanKind.SERVER)
        self.span.set_attributes({"gen_ai.provider.name": _PROVIDER, "gen_ai.request.model": model})
        self._model, self._record_prompts = model, record_prompts
        self._fields: dict[str, object] = {"id": "", **log_fields(self.span)}
        self.identify(request_id)
        self._n = 1
        self._replies: list[ReplyWatch] = []
        self.name_operation("text_completion")

    def identify(self, request_id: str) -> None:
        self._fields["id"] = request_id
        self.span.set_attribute("gen_ai.response.id", request_id)

    def name_operation(self, operation: str) -> None:
        self.labels = operation, _PROVIDER, self._model
        self.span.update_name(f"{operation} {self._model}")
        self.span.set_attribute("gen_ai.operation.name", operation)

    def describe(self, request: ValidRequest) -> None:
        sampling, model = request.sampling, request.policy.model
        if model.parent:  # it is in no metric's labels, as a trainer makes a name for each step
            self._fields["adapter"] = model.name
            self.span.set_attribute("gen_ai.response.model", model.name)
        self._fields["seed"] = sampling.seed
        if request.seed_scope != "request":
            self._fields["seed_scope"] = request.seed_scope
            self.span.set_attribute("seedspec.seed_scope", request.seed_scope)
        self._n = request.n
        self.span.set_attributes(
            {
                "gen_ai.request.seed": sampling.seed,
                "gen_ai.request.temperature": sampling.temperature,
                "gen_ai.request.max_tokens": max(each.max_tokens for each in request.prompts),
                "gen_ai.request.choice.count": request.n,
                "seedspec.fingerprint": model.fingerprint,
            }
        )
        if self._record_prompts:
            prompts = [it.text or list(it.token_ids) for it in request.prompts]
            self._fields["prompts"] = prompts
            self.span.set_attribute("seedspec.prompts", json.dumps(prompts))

    def watch_reply(self) -> "ReplyWatch":
        index = len(self._replies)
        self._replies.append(ReplyWatch(self, index, counts_prompt=index % self._n == 0))
        return self._replies[-1]

    def blame(self, field: str) -> None:
        """Records which field was refused, as far as that reads as a name: a key is any text."""
        name = match[0] if (match := _FIELD_NAME.match(field)) else ""
        self._fields["field"] = name
        self.span.set_attribute("seedspec.error.field", name)

    def end(self, error_type: str) -> None:
        """Ends the request's span, and records it.

        `error_type` is a gRPC status's name, or empty.
        """
        seconds = time.monotonic() - self.started_at
        self.metrics.duration.labels(*self.labels, error_type).observe(seconds)
        for reply in self._replies:
            reply.enter(None)
        used = [reply.usage for reply in self._replies if reply.usage]
        counts = {
            "gen_ai.usage.input_tokens": sum(each.prompt_tokens for each in used),
            "gen_ai.usage.output_tokens": sum(each.completion_tokens for each in used),
            "seedspec.tokens.drafted": sum(
                each.accepted_draft_tokens + each.rejected_draft_tokens for each in used
            ),
            "seedspec.tokens.accepted": sum(each.accepted_draft_tokens for each in used),
        }
        if reasoning := sum(each.reasoning_tokens for each in used):
            self.span.set_attribute("gen_ai.usage.reasoning.output_tokens", reasoning)
        reasons = [reply.finish_reason for reply in self._replies if reply.finish_reason]
        self.span.set_attributes({**counts, "gen_ai.response.finish_reasons": reasons})
        if error_type:
            self.span.set_attribute("error.type", error_type)
            self.span.set_status(trace.StatusCode.ERROR)
        self.span.end()
        self._fields |= {name.rpartition(".")[2]: count for name, count in counts.items()}
        fields = {"status": error_type or "OK", "seconds": round(seconds, 3), **self._fields}
        logger.info("%s", self.labels[0], extra={"fields": fields})


class ReplyWatch:
    """Times and traces one reply.

    A reply is in one phase at a time: queue, prefill or decode. Each is a span, and the parent of
    the workers' spans. A preemption or a failover sends it back to the first.
    """

    def __init__(self, request: RequestWatch, index: int, counts_prompt: bool) -> None:
        """A prompt counts once, whatever `n` is, as in a response's `usage`."""
        self.traceparent = ""  # of its phase, if the request is sampled
        self.usage: Usage | None = None
        self.finish_reason: FinishReason | None = None
        self._request, self._index, self._counts_prompt = request, index, counts_prompt
        self._phase: str | None = None
        self._span: trace.Span = trace.INVALID_SPAN
        self._first_token_at: float | None = None
        self.enter("queue")

    @property
    def log_fields(self) -> dict[str, str]:
        return log_fields(self._request.span)

    def enter(self, phase: str | None) -> None:
        if phase == self._phase:
            return
        self._phase = phase
        if not self._request.span.is_recording():
            return
        self._span.end()
        self._span = trace.INVALID_SPAN
        if phase:
            parent = trace.set_span_in_context(self._request.span)
            self._span = tracer.start_span(
                phase, parent, attributes={"seedspec.reply": self._index}
            )
        self.traceparent = traceparent_of(self._span)

    def note(self, event: str, attributes: Attributes = None) -> None:
        self._span.add_event(event, attributes)

    def note_piece(self, piece: Completion) -> None:
        request, now = self._request, time.monotonic()
        if self._first_token_at is None:
            self._first_token_at = now
            request.metrics.first_token.labels(*request.labels).observe(now - request.started_at)
        if (usage := piece.usage) is None:
            return
        if not self._counts_prompt:
            usage = replace(usage, prompt_tokens=0, cached_tokens=0)
        self.usage, self.finish_reason = usage, piece.finish_reason
        self.enter(None)
        request.metrics.tokens.labels("input").inc(usage.prompt_tokens)
        request.metrics.tokens.labels("cached").inc(usage.cached_tokens)
        request.metrics.tokens.labels("output").inc(usage.completion_tokens)
        if (later := usage.completion_tokens - 1) > 0:
            seconds = (now - self._first_token_at) / later
            request.metrics.per_token.labels(*request.labels).observe(seconds)
