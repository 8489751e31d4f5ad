"""The app that a Ray replica builds, without a cluster."""

import asyncio

import httpx
import pytest
import torch

from demur.errors import DemurError, DeviceError

# Ray raises this warning as it is imported, so the imports are inside a fixture.
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")


@pytest.fixture
def builder(monkeypatch):
    """Returns the function with which a replica builds its app, as it reaches that replica."""
    from ray import cloudpickle, serve

    from demur.server.ray import application

    builders = []
    ingress = serve.ingress
    monkeypatch.setattr(serve, "ingress", lambda build: builders.append(build) or ingress(build))

    def sent_to_replica(**arguments):
        application(arguments)
        return cloudpickle.loads(cloudpickle.dumps(builders[-1]))

    return sent_to_replica


def get(app, path, key="", route_prefix=""):
    async def ask():
        transport = httpx.ASGITransport(app, root_path=route_prefix)
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
            return await http.get(route_prefix + path, headers={"x-api-key": key})

    return asyncio.run(ask())


def test_a_replica_requires_the_keys_of_the_file_and_the_variable(builder, monkeypatch, tmp_path):
    (tmp_path / "keys").write_text("stored\n")
    with monkeypatch.context() as driver:
        driver.setenv("DEMUR_API_KEYS_FILE", str(tmp_path / "keys"))
        driver.setenv("DEMUR_API_KEYS", "listed")
        # Kubernetes sets this where there is a Service named demur.
        driver.setenv("DEMUR_PORT", "tcp://127.0.0.1:80")
        build = builder(replicas="2")
    app = build()
    statuses = [get(app, "/v1/models", key).status_code for key in ("stored", "listed", "")]
    assert statuses == [200, 200, 401]


def test_a_proxys_prefix_takes_the_place_of_rays(builder):
    app = builder(root_path="/ml/vision", api_keys=["secret"])()
    assert get(app, "/docs/", route_prefix="/vision").headers["location"] == "/ml/vision/docs"
    assert get(app, "/page/main.js", route_prefix="/vision").status_code == 200
    assert get(app, "/v1/models", route_prefix="/vision").status_code == 401


def test_a_replica_that_reserves_no_gpu_leaves_the_machines_alone(builder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    hardware = get(builder()(), "/v1/models/digits").json()["hardware"]
    assert "cuda" not in hardware.lower()


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_a_gpu_must_be_reserved_to_be_asked_for(builder, device):
    with pytest.raises(DemurError, match="give gpus=1"):
        builder(device=device)
    assert builder(device=device, gpus="0.25")


def test_a_replica_whose_device_keeps_failing_tells_ray(builder):
    from demur.server.ray import Replica

    replica = Replica()
    replica.app = builder()()
    replica.check_health()
    for _ in range(3):
        replica.app.device_health.record_failure(DeviceError("CUDA error: launch failure"))
    with pytest.raises(DeviceError, match="keeps failing"):
        replica.check_health()
