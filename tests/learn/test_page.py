"""The saved page, in a real browser."""

import shutil

import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import learn

sync_api = pytest.importorskip("playwright.sync_api")

NAME = "</script><img src=x onerror=alert(1)>$title"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    path, w = tmp_path_factory.mktemp("page") / "pass.html", tg.tensor(3.0, requires_grad=True)
    square = w**2
    learn.explain(square * 5, {NAME: w}).save(path)
    with sync_api.sync_playwright() as playwright:
        page, events = (
            playwright.chromium.launch(executable_path=executable, args=FLAGS).new_page(),
            [],
        )
        page.on("pageerror", lambda error: events.append(error))
        page.on("request", lambda request: events.append(request.url))
        page.goto(path.as_uri())
        yield page
        assert events == [path.as_uri()]


def get_frame(page):
    """Return the title, the numbers, and the name in the highlighted box."""
    frame = page.locator("section:visible")
    numbers = [text.strip() for text in frame.locator("pre").all_inner_texts()]
    names = page.locator("g.current text").all_text_contents()
    return frame.locator("h2").inner_text(), numbers, names[:1]


def test_keyboard_steps_through_both_passes(page):
    frames = []
    for key in ("Home", *["ArrowRight"] * 5):
        page.keyboard.press(key)
        frames.append(get_frame(page))
    assert frames == [
        ("Forward: pow", ["9", "3"], ["square"]),
        ("Forward: mul", ["45", "9"], ["loss"]),
        ("Backward: mul", ["1", "5", "45"], ["loss"]),
        ("Backward: pow", ["5", "30", "9"], ["square"]),
        *[("The leaves' gradients", ["30"], [])] * 2,
    ]
    for key, index in (("ArrowLeft", 3), ("f", 0), ("b", 2), ("End", 4)):
        page.keyboard.press(key)
        assert get_frame(page) == frames[index]


def test_buttons_and_boxes_select_a_step(page):
    page.keyboard.press("Home")
    page.get_by_role("button", name="Next").click()
    page.keyboard.press("Enter")
    assert get_frame(page)[0] == "Backward: mul"
    page.locator("svg g", has_text="square").first.click()
    assert get_frame(page)[0] == "Backward: pow"
    assert page.locator("section:visible mfrac").first.bounding_box()["height"] > 30


def test_users_name_stays_text(page):
    page.keyboard.press("End")
    assert f"d_{NAME}" in page.locator("section:visible").inner_text()
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def test_other_suffix_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"with \.html"):
        learn.explain(tg.ones((), requires_grad=True).sin()).save(tmp_path / "pass.png")
