"""What an operator can set."""

from dataclasses import dataclass

from demur.errors import DemurError

FINISH_SECONDS = 25
"""How long requests under way may take, once the port has closed."""


@dataclass(frozen=True)
class Settings:
    path: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    device: str = "auto"
    drain_seconds: int = 2
    """How long to go on answering after SIGTERM, while load balancers notice /readyz."""

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise DemurError(f"--port must be from 0 to 65535, not {self.port}.")
        if self.workers < 1:
            raise DemurError(f"--workers must be at least 1, not {self.workers}.")
        if self.drain_seconds < 0:
            raise DemurError(f"--drain-seconds cannot be negative, as {self.drain_seconds} is.")
