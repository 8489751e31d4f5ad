"""The same app under Ray Serve: `serve run demur.server.ray:application path=MODELS replicas=2`."""

from typing import Any

import torch
from ray import serve
from starlette.types import ASGIApp

from demur.errors import DemurError, DeviceError
from demur.server.http.app import Application
from demur.server.settings import read_settings

# Ray's own limit of five would leave nothing to batch. demur bounds its queue itself.
_REQUESTS_PER_REPLICA = 1024


class Replica:
    """What Ray wraps around the app, which it then sets as `app`."""

    app: Application

    def check_health(self) -> None:
        """Raise DeviceError if the device keeps failing, so that Ray replaces this replica."""
        if self.app.device_health.is_failing:
            raise DeviceError("This replica's device keeps failing: see its log.")


def application(arguments: dict[str, Any]) -> Any:
    """Return the service as a Ray Serve application.

    Args:
        arguments: `replicas`, each replica's `cpus` and `gpus`, and the fields of `Settings`.

    Raises:
        DemurError: A setting is unknown or not valid, or asks for a GPU while `gpus` is 0.
    """
    options = dict(arguments)
    replicas = int(options.pop("replicas", 1))
    cpus = int(options.pop("cpus", 1))
    gpus = float(options.pop("gpus", 0))
    # Ray owns the port, and on Kubernetes DEMUR_PORT may hold a Service's URL.
    settings = read_settings({"port": 0} | options)
    if gpus == 0:
        # Ray hides no GPU from a replica that has reserved none, so they would all take the first.
        if settings.device.startswith("cuda"):
            raise DemurError(
                f"The device {settings.device!r} needs each replica to reserve a GPU: give gpus=1, "
                "or a share such as gpus=0.25."
            )
        if settings.device == "auto":
            settings = settings.model_copy(update={"device": "cpu"})

    def build() -> ASGIApp:
        torch.set_num_threads(1)
        return Application(settings, threads=cpus)

    deployment = serve.deployment(
        serve.ingress(build)(Replica),
        name="demur",
        num_replicas=replicas,
        max_ongoing_requests=_REQUESTS_PER_REPLICA,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
    )
    return deployment.bind()
