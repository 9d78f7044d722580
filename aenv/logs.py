"""A node's log: a line for each event, which names the request and the sandbox that it is about."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any

from aenv.config import LogFormat

# A task inherits these from the one that starts it.
_context: ContextVar[Mapping[str, str]] = ContextVar("context", default=MappingProxyType({}))
# Messages quote guests, which must not be able to forge a line or control a terminal.
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0))}


def configure(log_format: LogFormat, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("aenv").setLevel(level.upper())


@contextmanager
def context(**ids: str | None) -> Iterator[None]:
    """Add these ids to all that the block logs. None removes an id."""
    token = _context.set({key: x for key, x in {**_context.get(), **ids}.items() if x is not None})
    try:
        yield
    finally:
        _context.reset(token)


def current_request() -> str | None:
    return _context.get().get("request")


def _fields(record: logging.LogRecord) -> dict[str, str]:
    return {**_context.get(), **getattr(record, "fields", {})}


def _time(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{key}={value}" for key, value in _fields(record).items())
        line = " ".join([_time(record), record.levelname, record.message, *fields])
        return line.translate(_ESCAPES)

    def formatException(self, ei: Any) -> str:
        lines = super().formatException(ei).split("\n")
        return "\n".join(f"  {line.translate(_ESCAPES)}" for line in lines)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _time(record), "level": record.levelname.lower(), "logger": record.name}
        entry |= {"message": record.getMessage(), **_fields(record)}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)
