"""The endpoints that orchestrators and Prometheus call."""

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response
from typing_extensions import TypedDict

from demur.errors import DeviceError, UnavailableError
from demur.server.inference.health import DeviceHealth
from demur.server.metrics import Metrics

PROBE_PATHS = ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready")


class Status(TypedDict):
    status: str


class Probes:
    """The health and metrics endpoints. Their docstrings are shown at /docs."""

    def __init__(self, metrics: Metrics, device_health: DeviceHealth) -> None:
        self._metrics = metrics
        self._device_health = device_health
        self._is_draining = False

    def start_draining(self) -> None:
        """Make the readiness probes fail from now on."""
        self._is_draining = True

    async def liveness(self) -> Status:
        """Answers whenever a worker can."""
        return {"status": "ok"}

    async def readiness(self) -> Status:
        """Answers 200 from when every worker is warm until the service is told to stop."""
        self._check_ready()
        return {"status": "ready"}

    async def live(self) -> dict[str, bool]:
        """Answers whenever a worker can, as /healthz does."""
        return {"live": True}

    async def ready(self) -> dict[str, bool]:
        """Answers 200 until the service is told to stop, as /readyz does."""
        self._check_ready()
        return {"ready": True}

    def metrics(self) -> Response:
        """Returns the Prometheus metrics, added up over all workers."""
        return Response(self._metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    def _check_ready(self) -> None:
        if self._is_draining:
            raise UnavailableError("The service is stopping.", "draining")
        if self._device_health.is_failing:
            raise DeviceError("This worker's device keeps failing: see the service's log.")
