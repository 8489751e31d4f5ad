"""What an operator can set."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from demur.errors import DemurError
from demur.hardware import usable_cores, usable_memory

FINISH_SECONDS = 25
"""How long requests under way may take, once the port has closed."""
CLOSING_SECONDS = 0.3
"""For connections that were being made at that moment to reach a worker."""

OPTIONS = {
    "host": "the address to listen on",
    "port": "the port; 0 picks a free one",
    "workers": "worker processes; 0 is one for each usable core, within reason",
    "device": "auto, cpu, cuda or cuda:N",
    "memory_mib": "each worker's memory for uploads and for decoding them",
    "queue_seconds": "how much work may wait for a network before requests get 503",
    "body_seconds": "how long a client may take to send a body",
    "hang_seconds": "how long a worker may be silent before it is replaced",
    "drain_seconds": "how long to go on answering after SIGTERM",
    "reload_seconds": "how often to look for new versions on disk",
    "log_format": "text, or json, which also logs each request",
    "review_dir": "keep flagged images, and some accepted ones, in this folder",
    "review_share": "the share of accepted images to keep",
    "review_mib": "the most that the review folder may hold",
}
_LEAST = {
    "workers": 0,
    "memory_mib": 16,
    "queue_seconds": 0,
    "body_seconds": 1,
    "hang_seconds": 3,
    "drain_seconds": 0,
    "reload_seconds": 0.01,
    "review_share": 0,
    "review_mib": 1,
}
_MOST_AUTOMATIC_WORKERS = 8
_WORKER_MIB = 768
"""Beside `memory_mib`."""
_NVIDIA_DRIVER = Path("/dev/nvidiactl")


@dataclass(frozen=True)
class Settings:
    """`OPTIONS` says what these mean."""

    path: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 0
    device: str = "auto"
    memory_mib: int = 1280
    queue_seconds: float = 3.0
    body_seconds: float = 120.0
    hang_seconds: int = 30
    drain_seconds: float = 2.0
    reload_seconds: float = 2.0
    log_format: str = "text"
    review_dir: str = ""
    review_share: float = 0.01
    review_mib: int = 1024
    api_keys: Sequence[str] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise DemurError(f"--port must be from 0 to 65535, not {self.port}.")
        for name, least in _LEAST.items():
            if not (value := getattr(self, name)) >= least:
                raise DemurError(
                    f"--{name.replace('_', '-')} must be at least {least}, not {value}."
                )
        if self.log_format not in ("text", "json"):
            raise DemurError(f"--log-format is text or json, not {self.log_format!r}.")
        if self.review_share > 1:
            raise DemurError(f"--review-share is a share such as 0.01, not {self.review_share}.")
        if isinstance(self.api_keys, str) or not all(map(_fits_a_header, self.api_keys)):
            raise DemurError("API keys are a list of texts, each of ASCII and without spaces.")

    @classmethod
    def parse(cls, options: dict[str, Any]) -> Self:
        """From text, paths or numbers. The number of workers is settled too."""
        if unknown := options.keys() - {"path", "api_keys", *OPTIONS}:
            raise DemurError(f"There is no option {min(unknown)!r}.")
        kinds = {"path": os.fspath} | {name: type(getattr(cls, name)) for name in OPTIONS}
        given = {name: value for name, value in options.items() if value is not None}
        settings = cls(**given | {n: kind(given[n]) for n, kind in kinds.items() if n in given})
        return replace(settings, workers=settings.workers or settings._fitting_workers())

    def _fitting_workers(self) -> int:
        if self.device != "cpu" and _NVIDIA_DRIVER.exists():
            return 1  # Each would keep its own copy of everything on the GPU.
        room = usable_memory() // 2**20 // (_WORKER_MIB + self.memory_mib)
        return max(1, min(usable_cores(), room, _MOST_AUTOMATIC_WORKERS))


def environment_keys() -> list[str]:
    listed = os.environ.get("DEMUR_API_KEYS")
    return [key.strip() for key in listed.split(",")] if listed else []


def _fits_a_header(key: str) -> bool:
    return bool(key) and all("!" <= letter <= "~" for letter in key)
