"""How the command and the workers write their logs."""

import json
import logging
from datetime import UTC, datetime

from demur.system.text import printable


class _TextFormatter(logging.Formatter):
    """Writes the message alone, with its control characters escaped."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(record.message)


class _JSONFormatter(logging.Formatter):
    """Writes one JSON object a line. Logging with `extra={"fields": {...}}` adds to the object."""

    def format(self, record: logging.LogRecord) -> str:
        created = datetime.fromtimestamp(record.created, UTC)
        entry = {
            "time": created.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def log_to_stderr(log_format: str = "text") -> None:
    """Send demur's log to standard error, in the format "text" or "json"."""
    as_json = log_format == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(_JSONFormatter() if as_json else _TextFormatter())
    logging.basicConfig(handlers=[handler])
    # A warning that is printed as it is would be a line that is not JSON.
    logging.captureWarnings(as_json)
    logging.getLogger("demur").setLevel(logging.INFO)
