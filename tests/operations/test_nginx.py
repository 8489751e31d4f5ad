"""The shipped configuration of nginx, and the service behind it under a prefix and TLS."""

import os
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

import demur
from demur.bundle.locations import artifacts_folder
from demur.errors import TooLargeError, UnavailableError
from tests.files import encoded
from tests.operations.programs import nginx, run, stand_in
from tests.serving import Server, free_port

SEVEN = artifacts_folder() / "samples/seven.png"


@pytest.fixture(scope="module")
def prefixed():
    variables = {"DEMUR_ROOT_PATH": "/vision", "DEMUR_API_KEYS": "secret"}
    with Server(env=os.environ | variables) as running:
        yield running


@pytest.fixture(scope="module", params=["http://demur;", "http://demur/;"], ids=["kept", "cut"])
def site(request, prefixed, tmp_path_factory):
    """The service's URL and its certificate. One proxy keeps the prefix, and one strips it."""
    folder = tmp_path_factory.mktemp("nginx")
    subject = ["-subj", "/CN=demur", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", "key.pem", "-out", "cert.pem"]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files, cwd=folder)
    changes = {
        ":8000;": ":8000 ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;",
        "location / ": "location /vision/ ",
        "http://demur;": request.param,
    }
    with nginx(folder, [prefixed.http.base_url.port] * 2, changes) as port:
        yield f"https://127.0.0.1:{port}/vision", folder / "cert.pem"


@pytest.fixture
def page(browser):
    with browser.new_page(ignore_https_errors=True) as page:
        yield page


def test_the_client_the_probes_and_redirects(site, monkeypatch):
    url, certificate = site
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with demur.Client(url, api_key="secret") as client:
        assert client.predict(SEVEN)["decision"] == "7"
    with httpx.Client(verify=False, trust_env=False, follow_redirects=True) as http:
        for path in ("", "/healthz", "/readyz", "/v2/health/live", "/docs/"):
            assert http.get(url + path).status_code == 200
        assert http.get(f"{url}/v1/models").status_code == 401
        key = {"authorization": "Bearer secret"}
        reply = http.post(f"{url}/v1/predict/", content=SEVEN.read_bytes(), headers=key)
        assert (reply.url, reply.json()["decision"]) == (f"{url}/v1/predict", "7")


def test_the_page(site, page):
    page.goto(site[0])
    page.fill("#key input", "secret")
    page.click("#key button")
    page.click("#samples button[data-file='seven.png']")
    expect(page.locator("article h2")).to_contain_text("7")
    expect(page.locator("article pre")).to_contain_text(f"{site[0]}/v1/models/digits/predict")


def test_a_request_can_be_tried_at_docs(site, page):
    page.goto(f"{site[0]}/docs")
    page.click("[data-path='/healthz']")
    page.get_by_role("button", name="Try it out").click()
    with page.expect_response(f"{site[0]}/healthz") as reply:
        page.get_by_role("button", name="Execute").click()
    assert reply.value.json() == {"status": "ok"}


@pytest.fixture
def proxied(server, tmp_path):
    with (
        nginx(tmp_path, [server.http.base_url.port] * 2) as port,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        yield http


def test_a_clients_request_id_is_kept_and_a_missing_one_is_made(proxied):
    assert proxied.get("/healthz", headers={"x-request-id": "7a"}).headers["x-request-id"] == "7a"
    assert len(proxied.get("/healthz").headers["x-request-id"]) == 32


@pytest.mark.parametrize("framing", [bytes, lambda file: iter([file])], ids=["sized", "chunked"])
def test_an_upload_is_not_written_to_disk(proxied, mnist, tmp_path, framing):
    photo = encoded(Image.fromarray(mnist[0].source).resize((2800, 2800)), "BMP")
    assert proxied.post("/v1/predict", content=framing(photo)).json()["class"] == mnist[0].label
    refused = proxied.post("/v1/predict?gamma=2", content=framing(photo))
    assert refused.json()["code"] == "invalid_option"
    log = (tmp_path / "error.log").read_text()
    assert "temporary file" not in log
    assert "client_body" not in log


def test_a_request_that_runs_out_of_time_is_not_sent_to_the_next_replica(tmp_path):
    received = []
    finished = threading.Event()

    class BusyReplica(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.path)
            finished.wait(60)

    sooner = {
        "read_timeout 600s": "read_timeout 1s",
        "upstream_timeout 5s": "upstream_timeout 500ms",
    }
    with ExitStack() as stack:
        ports = [stack.enter_context(stand_in(BusyReplica)) for _ in range(2)]
        port = stack.enter_context(nginx(tmp_path, ports, sooner))
        stack.callback(finished.set)
        reply = httpx.post(f"http://127.0.0.1:{port}/v1/predict", content=b"a", trust_env=False)
    assert reply.status_code == 504
    assert received == ["/v1/predict"]


def test_the_client_explains_a_proxys_own_refusals(tmp_path):
    with (
        nginx(tmp_path, [free_port(), free_port()], {"size 256m": "size 1k"}) as port,
        demur.Client(f"http://127.0.0.1:{port}") as client,
    ):
        with pytest.raises(TooLargeError, match="client_max_body_size"):
            client.predict(bytes(2000))
        with pytest.raises(UnavailableError, match="502: the service behind it is down"):
            client.predict(b"a")
