import math
import os
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

from demur.bundle.locations import artifacts_folder
from demur.bundle.store import read_bundle, write_bundle
from tests.files import encoded
from tests.operations.programs import run
from tests.serving import Server

SAMPLES = artifacts_folder() / "samples"
HOSTILE = "<img src=x onerror=alert(1)>"


def arc(x, y, width, height, start, end):
    angles = (math.radians(start + (end - start) * step / 12) for step in range(13))
    return [(x + width * math.cos(angle), y + height * math.sin(angle)) for angle in angles]


STROKES = {
    "0": [arc(0.5, 0.5, 0.22, 0.36, 0, 360)],
    "1": [[(0.52, 0.15), (0.48, 0.85)]],
    "2": [[*arc(0.48, 0.33, 0.2, 0.18, 190, 390), (0.25, 0.85), (0.8, 0.83)]],
    "3": [arc(0.45, 0.32, 0.22, 0.17, 210, 450) + arc(0.45, 0.67, 0.25, 0.18, 270, 510)],
    "4": [[(0.35, 0.15), (0.25, 0.55), (0.78, 0.53)], [(0.65, 0.15), (0.6, 0.87)]],
    "5": [[(0.75, 0.15), (0.36, 0.17), (0.32, 0.47), *arc(0.46, 0.65, 0.24, 0.2, 240, 510)]],
    "6": [arc(0.62, 0.62, 0.32, 0.47, 270, 180) + arc(0.5, 0.67, 0.2, 0.18, 180, -180)],
    "7": [[(0.22, 0.2), (0.76, 0.19), (0.42, 0.87)]],
    "8": [arc(0.5, 0.31, 0.17, 0.16, 0, 360), arc(0.5, 0.67, 0.2, 0.2, 0, 360)],
    "9": [[*arc(0.48, 0.33, 0.19, 0.17, 0, 360), (0.6, 0.88)]],
}


@pytest.fixture
def page(browser):
    """Only the HTTP statuses in `page.expected` may reach the console."""
    with browser.new_page() as page:
        faults, page.expected = [], ()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on(
            "request",
            lambda r: "//127.0.0.1:" in r.url or r.url.startswith("data:") or faults.append(r.url),
        )
        yield page
    assert not [text for text in faults if not any(f"status of {s}" in text for s in page.expected)]


def test_uploads_get_their_answers_in_order(page, server):
    page.goto(server.url)
    expect(page.locator("#model")).to_have_value("digits")
    page.expected, names = (415,), ("seven.png", "boot.png", "it's.png")
    contents = *((SAMPLES / name).read_bytes() for name in names[:2]), b"junk"
    files = [
        {"name": n, "mimeType": "image/png", "buffer": b}
        for n, b in zip(names, contents, strict=True)
    ]
    page.set_input_files("#files", files)
    expect(page.locator("article h2")).to_have_text(
        ["Accepted: 7", "Do not trust this answer", "No answer"]
    )
    expect(page.locator("article .why").nth(1)).to_contain_text("unlike those that the model knows")
    assert page.locator("article img").first.evaluate("image => image.naturalWidth") == 28
    curl = page.locator("article pre").first.inner_text()
    assert '"decision":"7"' in run("sh", "-c", curl, cwd=SAMPLES)
    page.click("#report")
    expect(page.locator("h1")).to_contain_text("digits")


def test_a_picture_that_barely_passes_is_called_unusual(page, server, digits, mnist):
    images = [example.source for example in mnist[2000:2300]]
    answers = zip(images, digits.predict_many(images), strict=True)
    accepted = [
        (answer["familiarity"], image) for image, answer in answers if not answer["outlier"]
    ]
    unusual = next(image for familiarity, image in accepted if familiarity < 0.09)
    ordinary = next(image for familiarity, image in accepted if familiarity > 0.11)
    page.goto(server.url)
    expect(page.locator("#model")).to_have_value("digits")
    files = [
        {"name": "digit.png", "mimeType": "image/png", "buffer": encoded(image)}
        for image in (unusual, ordinary)
    ]
    page.set_input_files("#files", files)
    expect(page.locator("article .why")).to_contain_text(
        ["The picture is unusual, though not enough", "Nothing in the picture looks strange"]
    )


@pytest.mark.parametrize(("size", "corner"), [(1, 0), (0.4, 0.55)], ids=["large", "small"])
def test_clearly_drawn_digits_are_read_and_accepted(page, server, size, corner):
    page.goto(server.url)
    for digit, strokes in STROKES.items():
        page.click("#clear")
        box = page.locator("#pad").bounding_box()
        for stroke in strokes:
            for index, point in enumerate(stroke):
                x, y = (box["width"] * (corner + size * share) for share in point)
                page.mouse.move(box["x"] + x, box["y"] + y)
                index or page.mouse.down()
            page.mouse.up()
        expect(page.locator("article h2")).to_have_text(f"Accepted: {digit}")


def test_the_keyboard_is_enough_on_a_dark_phone(page, server):
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(server.url)
    page.focus("#clear")
    for key in ("Tab", "Space", *["ArrowDown"] * 10, "Space"):
        page.keyboard.press(key)
    expect(page.locator("article h2")).to_have_text("Accepted: 1")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("article .why")).to_contain_text("No class reaches")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


@pytest.mark.parametrize("event", ["paste", "drop"])
def test_pasting_and_dropping(page, server, event):
    page.goto(server.url)
    expect(page.locator("#model")).to_have_value("digits")
    page.evaluate(
        """async ([type, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "a.png"));
            const Kind = type === "drop" ? DragEvent : ClipboardEvent;
            document.dispatchEvent(new Kind(type, { clipboardData: data, dataTransfer: data }));
        }""",
        [event, list((SAMPLES / "seven.png").read_bytes())],
    )
    expect(page.locator("article h2")).to_have_text("Accepted: 7")


def test_a_key_a_second_model_and_hostile_labels(page, tmp_path):
    bundle = read_bundle()
    manifest = bundle.manifest.model_copy(update={"labels": [f"{HOSTILE}{n}" for n in range(10)]})
    write_bundle(tmp_path / "a", bundle, lambda _: "")
    write_bundle(tmp_path / "b #?", replace(bundle, manifest=manifest), lambda _: "")
    with Server(tmp_path, env=os.environ | {"DEMUR_API_KEYS": "secret"}) as server:
        page.expected = (401,)
        page.goto(server.url)
        page.fill("#key input", "secret")
        page.keyboard.press("Enter")
        page.click("[data-file='seven.png']")
        expect(page.locator("article h2")).to_have_text("Accepted: 7")
        page.select_option("#model", "b #?")
        expect(page.locator("article h2")).to_have_text(f"Accepted: {HOSTILE}7")
        assert "secret" not in page.locator("article pre").inner_text()


def test_a_regression_shows_its_intervals(page):
    with Server(Path(__file__).parents[1] / "golden/format-1/regression") as server:
        (model,) = server.http.get("/v1/models").json()["models"]
        page.goto(server.url)
        expect(page.locator("#model")).to_have_value("regression")
        page.set_input_files("#files", [SAMPLES / "seven.png"] * model["input"]["frames"])
        expect(page.locator("article tr")).to_contain_text(["interval:"] * len(model["labels"]))
