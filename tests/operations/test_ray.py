"""The app that a Ray replica builds, without a cluster."""

import asyncio

import httpx
import pytest


async def status(app, key):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as http:
        response = await http.get("/v1/models", headers={"x-api-key": key})
    return response.status_code


# Ray raises this warning as it is imported, so the imports are inside the test.
@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")
def test_a_replica_requires_the_keys_of_the_file_and_the_variable(monkeypatch, tmp_path):
    from ray import cloudpickle, serve

    from demur.server.ray import application

    builders = []
    ingress = serve.ingress
    monkeypatch.setattr(serve, "ingress", lambda build: builders.append(build) or ingress(build))
    (tmp_path / "keys").write_text("stored\n")
    with monkeypatch.context() as driver:
        driver.setenv("DEMUR_API_KEYS_FILE", str(tmp_path / "keys"))
        driver.setenv("DEMUR_API_KEYS", "listed")
        # Kubernetes sets this where there is a Service named demur.
        driver.setenv("DEMUR_PORT", "tcp://127.0.0.1:80")
        application({"replicas": "2"})
    app = cloudpickle.loads(cloudpickle.dumps(builders[0]))()
    assert [asyncio.run(status(app, key)) for key in ("stored", "listed", "")] == [200, 200, 401]
