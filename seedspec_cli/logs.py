"""A service's log, on standard error: one line for each event, as text or as JSON."""

import datetime
import json
import logging
import re

_OUR_PACKAGES = (
    "draft_service",
    "gateway",
    "seedspec",
    "seedspec_cli",
    "seedspec_engine",
    "verify_service",
)


def start_logging(service: str, as_json: bool) -> None:
    """Sends the log to standard error, as text or JSON.

    An event's values are passed as `extra={"fields": {...}}`.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(service) if as_json else _Text(service))
    logging.basicConfig(handlers=[handler])
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)


class _Text(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__(f"%(asctime)s {service:7} %(levelname)s %(message)s", "%X")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        pairs = (f" {name}={_quoted(value)}" for name, value in fields.items())
        return super().formatMessage(record) + "".join(pairs)


class _Json(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        event = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "service": self._service,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            event["exception"] = self.formatException(record.exc_info)
        return json.dumps(event)


def _quoted(value: object) -> str:
    """Quotes a value if need be, so that a user's text can't forge a field or a line."""
    return (
        value
        if isinstance(value, str) and re.fullmatch(r"[\w.]+", value, re.A)
        else json.dumps(value)
    )
