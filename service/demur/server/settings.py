"""What an operator can set."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from demur.errors import DemurError

FINISH_SECONDS = 25
"""How long requests under way may take, once the port has closed."""
CLOSING_SECONDS = 0.3
"""For connections that were being made at that moment to reach a worker."""

OPTIONS = {
    "host": "the address to listen on",
    "port": "the port; 0 picks a free one",
    "workers": "worker processes",
    "device": "auto, cpu, cuda or cuda:N",
    "memory_mib": "each worker's memory for uploads and for decoding them",
    "queue_seconds": "how much work may wait for a network before requests get 503",
    "body_seconds": "how long a client may take to send a body",
    "hang_seconds": "how long a worker may be silent before it is replaced",
    "drain_seconds": "how long to go on answering after SIGTERM",
}
_LEAST = {
    "workers": 1,
    "memory_mib": 16,
    "queue_seconds": 0,
    "body_seconds": 1,
    "hang_seconds": 3,
    "drain_seconds": 0,
}


@dataclass(frozen=True)
class Settings:
    """`OPTIONS` says what these mean."""

    path: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    device: str = "auto"
    memory_mib: int = 1280
    queue_seconds: float = 3.0
    body_seconds: float = 120.0
    hang_seconds: int = 30
    drain_seconds: float = 2.0
    api_keys: Sequence[str] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise DemurError(f"--port must be from 0 to 65535, not {self.port}.")
        for name, least in _LEAST.items():
            if not (value := getattr(self, name)) >= least:
                raise DemurError(
                    f"--{name.replace('_', '-')} must be at least {least}, not {value}."
                )
        if isinstance(self.api_keys, str) or not all(map(_fits_a_header, self.api_keys)):
            raise DemurError("API keys are a list of texts, each of ASCII and without spaces.")


def _fits_a_header(key: str) -> bool:
    return bool(key) and all("!" <= letter <= "~" for letter in key)
