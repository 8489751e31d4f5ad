"""What orchestrators and Prometheus ask."""

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response
from typing_extensions import TypedDict

from demur.errors import UnavailableError
from demur.server.metrics import Metrics


class Status(TypedDict):
    status: str


class Probes:
    def __init__(self, metrics: Metrics) -> None:
        self.draining = False
        self._metrics = metrics

    async def liveness(self) -> Status:
        """Answers whenever a worker can."""
        return {"status": "ok"}

    async def readiness(self) -> Status:
        """Answers 200 from when every worker is warm until the service is told to stop."""
        if self.draining:
            raise UnavailableError("The service is stopping.", "draining")
        return {"status": "ready"}

    async def live(self) -> dict[str, bool]:
        """As /healthz."""
        return {"live": bool(await self.liveness())}

    async def ready(self) -> dict[str, bool]:
        """As /readyz."""
        return {"ready": bool(await self.readiness())}

    def metrics(self) -> Response:
        """Prometheus metrics, added up over all workers."""
        return Response(self._metrics.exposition(), media_type=CONTENT_TYPE_LATEST)
