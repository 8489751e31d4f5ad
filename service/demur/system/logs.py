"""How the command and the workers write their logs."""

import json
import logging
from datetime import UTC, datetime

from demur.system.text import printable


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(record.message)


class _Json(logging.Formatter):
    """One object a line. `extra={"fields": {...}}` adds to it."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def log_to_stderr(log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Lines())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(log_format == "json")
    logging.getLogger("demur").setLevel(logging.INFO)
