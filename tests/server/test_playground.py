"""The page, in headless Chromium, on the demo model."""

import contextlib
import json

import pytest
from playwright.sync_api import expect

from support.server import PATIENCE, RiggedServer, until

MARKUP = "<img src=x onerror=window.hacked=1><b>bold</b>"
QUESTION = "Eva owns 11 pens. She triples the pile, wins 4 and then drops 6. How many pens does Eva have?"


@pytest.fixture(scope="module")
def demo(tmp_path_factory, browser):
    flags = ["demo", "--device", "cpu", "--served-model-name", MARKUP]
    with contextlib.closing(RiggedServer(tmp_path_factory.mktemp("demo") / "log", flags, key="sesame")) as server:
        yield server.ready()


@pytest.fixture
def page(browser, demo):
    """Logged in. Afterwards: no script failed or was smuggled in, and nothing came from elsewhere."""
    page, urls, errors = browser.new_page(), [], []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(demo.url)
    page.fill("#key", demo.key)
    page.press("#key", "Enter")
    page.uncheck("#slow")
    page.fill("#prompt", QUESTION)
    yield page
    demo.release()
    assert errors == []
    assert page.evaluate("window.hacked") is None
    assert page.locator("img").count() == 0
    assert {url.removeprefix(demo.url) for url in urls} <= {"/", "/playground/options", "/playground/run"}
    page.close()


def chat(demo, **fields):
    messages = [{"role": "user", "content": QUESTION}]
    answer = demo.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=128, **fields).json()
    return answer["choices"][0]["message"]["content"], answer["usage"]["nfe"]


def expect_answer(page, text, nfe):
    expect(page.locator("#nfe")).to_have_text(str(nfe))
    expect(page.locator("#status")).to_contain_text("finished")
    assert page.text_content("#output") == text


def test_blocks_denoise_live_and_a_threshold_changes_the_run(page, demo):
    page.select_option("#strategy", "multi_bd")
    page.fill("#option-accept_threshold-slider", "1")
    careful = chat(demo, decoding_strategy="multi_bd", decoding_options={"accept_threshold": 1})
    bold = chat(demo, decoding_strategy="multi_bd", decoding_options={"accept_threshold": 0.3})
    assert bold[1] < careful[1]
    demo.hold()
    page.click("#run")
    demo.step(3)
    expect(page.locator("#nfe")).to_have_text("3")
    assert page.locator("#output .mask").count() > 0
    assert page.locator("#output .fresh").count() > 0
    demo.release()
    expect_answer(page, *careful)
    page.check("#slow")
    page.fill("#option-accept_threshold-slider", "0.3")
    expect_answer(page, *bold)
    page.fill("#step", "0")
    expect(page.locator("#nfe")).to_have_text("1")


def test_stop_frees_the_request(page, demo):
    before = demo.metrics()["requests_total:disconnected"]
    demo.hold()
    page.click("#run")
    demo.step()
    page.click("#stop")
    expect(page.locator("#status")).to_have_text("stopped")
    until(lambda: demo.metrics()["requests_total:disconnected"] == before + 1)


def test_text_stays_text(page):
    assert page.text_content("#model") == MARKUP
    page.fill("#prompt", MARKUP)
    page.fill("#option-block_size", "0")
    page.click("#run")
    expect(page.locator("#error")).to_contain_text("block_size must be")
    # The demo model writes no markup, so a stand-in for the route does.
    frame = {"settled": [MARKUP], "draft": [None, MARKUP], "rest": "", "nfe": 1, "seconds": 1, "finish_reason": None}
    stream = f"data: {json.dumps(frame)}\n\ndata: {json.dumps({'error': {'message': MARKUP}})}\n\n"
    page.route("**/playground/run", lambda route: route.fulfill(body=stream, content_type="text/event-stream"))
    page.click("#run")
    expect(page.locator("#error")).to_have_text(MARKUP)
    expect(page.locator("#output")).to_have_text(MARKUP * 2)
