"""A page on another origin calls the service, in a real browser."""

import os
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest
from playwright.sync_api import Error

from demur.bundle.locations import artifacts_folder
from tests.operations.programs import stand_in
from tests.serving import Server

ASK = """async ({ url, key, form }) => {
  const image = await (await fetch("seven.png")).blob();
  const headers = key ? { Authorization: `Bearer ${key}`, "X-Request-ID": "from-a-page" } : {};
  let body;
  if (form) {
    body = new FormData();
    body.append("image", image);
  } else {
    body = await new Response(image.stream().pipeThrough(new CompressionStream("gzip"))).blob();
    headers["Content-Encoding"] = "gzip";
  }
  const reply = await fetch(url, { method: "POST", body, headers });
  return { status: reply.status, id: reply.headers.get("X-Request-ID"), ...(await reply.json()) };
}"""
SITE = partial(SimpleHTTPRequestHandler, directory=artifacts_folder() / "samples")


@pytest.fixture(scope="module")
def origin():
    with stand_in(SITE) as port:
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def open_to_origin(origin):
    variables = {"DEMUR_CORS_ORIGIN": f"https://example.com, {origin}", "DEMUR_API_KEYS": "secret"}
    with Server(env=os.environ | variables) as running:
        yield running


def ask(browser, origin, server, **request):
    with browser.new_page() as page:
        page.goto(origin)
        return page.evaluate(ASK, {"url": f"{server.url}/v1/predict", **request})


@pytest.mark.parametrize("form", [True, False], ids=["form", "gzip"])
def test_a_page_of_the_origin_reads_an_answer_and_its_id(browser, origin, open_to_origin, form):
    answer = ask(browser, origin, open_to_origin, key="secret", form=form)
    assert (answer["decision"], answer["id"]) == ("7", "from-a-page")


def test_it_can_read_why_it_was_refused(browser, origin, open_to_origin):
    refusal = ask(browser, origin, open_to_origin, key="wrong", form=True)
    assert (refusal["status"], refusal["code"]) == (401, "unauthorized")


def test_a_page_of_another_origin_reads_nothing(browser, open_to_origin):
    with stand_in(SITE) as port, pytest.raises(Error, match="Failed to fetch"):
        ask(browser, f"http://127.0.0.1:{port}", open_to_origin, key="secret", form=True)


def test_without_the_option_no_page_does(browser, origin, server):
    with pytest.raises(Error, match="Failed to fetch"):
        ask(browser, origin, server, form=True)
