"""A service as it is set up for a web site: under a prefix, with keys, and open to one origin."""

import re

import pytest

import demur
from demur.bundle.locations import artifacts_folder
from demur.errors import DemurError
from demur.server.http.app import Application
from demur.server.settings import read_settings
from tests.serving import Server

SEVEN = (artifacts_folder() / "samples/seven.png").read_bytes()
KEY = {"x-api-key": "secret"}
ORIGIN = "https://app.example.com"
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,traceparent",
}
either_way = pytest.mark.parametrize("prefix", ["/ml/demur", ""], ids=["kept", "stripped"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("secret\n")
    origins = ("--cors-origin", f"{ORIGIN}/", "--cors-origin", "http://localhost:5173")
    with Server("--root-path", "/ml/demur/", "--api-keys-file", keys, *origins) as running:
        yield running


@either_way
def test_predictions_need_a_key_and_count_under_their_route(site, prefix):
    series = {"route": "/v1/models/{name}/predict", "status": "200"}
    site.http.headers.update(KEY)
    before = site.metric("demur_requests_total", **series)
    with demur.Client(site.url + prefix, "digits", api_key="secret") as client:
        assert client.predict(SEVEN)["class"] == "7"
    assert site.metric("demur_requests_total", **series) == before + 1
    site.http.headers.pop("x-api-key")

    assert site.http.post(f"{prefix}/v1/predict", content=SEVEN).status_code == 401
    for path in ("/v1/models", "/metrics", "/metrics/", "/v2"):
        assert site.http.get(prefix + path).status_code == 401


@either_way
def test_the_probes_the_page_and_the_description_stay_open(site, prefix):
    for path in ("/healthz", "/readyz", "/v2/health/ready", "/", "/page/main.js"):
        assert site.http.get(prefix + path).status_code == 200
    docs = site.http.get(f"{prefix}/docs").text
    links = re.findall(r"""(?:src="|href="|url: ')([^"']+)""", docs)
    assert len(links) >= 4
    for link in links:
        assert link.startswith("/ml/demur/")
        assert site.http.get(prefix + link.removeprefix("/ml/demur")).status_code == 200
    assert site.http.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/ml/demur"}]


@either_way
def test_a_redirect_keeps_the_prefix_and_names_no_scheme_or_host(site, prefix):
    reply = site.http.post(f"{prefix}/v1/predict/?gamma=0.5", content=SEVEN, headers=KEY)
    assert reply.headers["location"] == "/ml/demur/v1/predict?gamma=0.5"
    assert site.http.get(f"{prefix}/docs/").headers["location"] == "/ml/demur/docs"
    assert site.http.get("/ml/demur").headers["location"] == "/ml/demur/"


def test_a_path_that_only_begins_as_the_prefix_does_is_not_under_it(site):
    assert site.http.get("/ml/demurv1/models").status_code == 401
    reply = site.http.get("/ml/demurv1/models", headers=KEY)
    assert reply.json()["error"].endswith("See /ml/demur/docs.")


def test_a_prefix_that_is_also_a_route_is_refused():
    with pytest.raises(DemurError, match="clashes with the route /v1/predict"):
        Application(read_settings({"root_path": "/v1"}), threads=1)


def test_a_preflight_needs_no_key(site):
    for origin in (ORIGIN, "http://localhost:5173"):
        reply = site.http.options("/v1/predict", headers=PREFLIGHT | {"origin": origin})
        assert reply.status_code == 200
        assert reply.headers["access-control-allow-origin"] == origin
        assert reply.headers["access-control-allow-headers"] == "authorization,traceparent"
    assert site.http.options("/v1/predict", headers={"origin": ORIGIN}).status_code == 401


def test_another_origin_is_allowed_nothing(site):
    other = {"origin": f"{ORIGIN}.example.org"}
    preflight = site.http.options("/v1/predict", headers=PREFLIGHT | other)
    answer = site.http.post("/v1/predict", content=SEVEN, headers=KEY | other)
    for reply in (preflight, answer):
        assert "access-control-allow-origin" not in reply.headers


def test_without_the_option_no_origin_is_allowed(server):
    preflight = server.http.options("/v1/predict", headers=PREFLIGHT | {"origin": ORIGIN})
    answer = server.http.post("/v1/predict", content=SEVEN, headers={"origin": ORIGIN})
    for reply in (preflight, answer):
        assert not [name for name in reply.headers if name.startswith("access-control")]
