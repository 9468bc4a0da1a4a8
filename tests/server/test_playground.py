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
    frame = {"settled": [MARKUP], "draft": [None, MARKUP], "rest": "", "erased": [], "nfe": 1, "steps": 1}
    stream = f"data: {json.dumps(frame)}\n\ndata: {json.dumps({'error': {'message': MARKUP}})}\n\n"
    page.route("**/playground/run", lambda route: route.fulfill(body=stream, content_type="text/event-stream"))
    page.click("#run")
    expect(page.locator("#error")).to_have_text(MARKUP)
    expect(page.locator("#output")).to_have_text(MARKUP * 2)


def test_a_regex_or_a_schema_shapes_the_answer(page):
    for pattern, text in [(" It is 7\\.\n", " It is 7."), (' {"const": "seven"}', '"seven"')]:
        page.fill("#pattern", pattern)
        page.click("#run")
        expect(page.locator("#output")).to_have_js_property("textContent", text)
    page.fill("#pattern", "(")
    page.click("#run")
    expect(page.locator("#error")).to_contain_text("The regex is not valid")


def test_the_examples_are_answered(page):
    for name, result in [("Marbles", 12), ("Books", 15), ("Pens", 33)]:
        page.click(f"#examples >> text={name}")
        expect(page.locator("#output")).to_contain_text(f"#### {result}")


def test_nothing_of_an_earlier_run_stays_and_an_error_is_in_view_on_a_phone(page, demo):
    page.set_viewport_size({"width": 360, "height": 640})
    page.click("#run")
    expect_answer(page, *chat(demo))
    page.select_option("#strategy", "bd3lm")
    expect_answer(page, *chat(demo, decoding_strategy="bd3lm"))
    page.select_option("#strategy", index=0)
    for typed, message in [
        ("0.5-", "accept_threshold must be a number."),
        ("7", "accept_threshold must be a number from 0 to 1"),
    ]:
        page.locator("#option-accept_threshold").select_text()
        page.keyboard.type(f"{typed}\n")
        expect(page.locator("#error")).to_contain_text(message)
        expect(page.locator("#error")).to_be_in_viewport(ratio=1)
        assert page.locator("#figures b").all_text_contents() == ["0", "0", "0", "0.00", "0"]
        assert (page.text_content("#output"), page.text_content("#status")) == ("", "failed")
    assert page.evaluate("scrollY") > 0 and page.evaluate("document.documentElement.scrollWidth") <= 360


def test_stop_holds_a_replay_where_it_is_and_scrubbing_is_not_denoising(page, demo):
    page.fill("#option-accept_threshold-slider", "1")
    page.check("#slow")
    text, nfe = chat(demo, decoding_options={"accept_threshold": 1})
    page.clock.install(time=0)
    page.clock.pause_at(1000)
    page.click("#run")
    expect(page.locator("#status")).to_have_text("replaying")
    page.clock.run_for(1000)
    shown = int(page.text_content("#nfe"))
    page.click("#stop")
    page.clock.run_for(1000)
    assert 0 < shown < nfe and page.text_content("#status") == f"paused at forward {shown} of {nfe}"
    page.fill("#step", str(nfe - 1))
    expect_answer(page, text, nfe)
    page.fill("#step", "0")
    assert page.text_content("#status") == f"paused at forward 1 of {nfe}"


def test_steps_count_apart_from_forwards(page, demo):
    page.fill("#option-accept_threshold-slider", "1")
    page.fill("#sampling-speculative_steps", "3")
    page.click("#run")
    text, steps = chat(demo, decoding_options={"accept_threshold": 1})
    expect(page.locator("#status")).to_contain_text("finished")
    assert (
        page.text_content("#output") == text
        and int(page.text_content("#nfe")) < int(page.text_content("#steps")) == steps
    )


def test_an_erased_token_is_struck_out_before_the_suffix(page):
    page.select_option("#strategy", "wino")
    page.fill("#sampling-max_tokens", "32")
    page.fill("#suffix", " pens.")
    page.click("#run")
    expect(page.locator("#status")).to_have_text("finished: length")
    page.fill("#step", str(page.evaluate("run.frames.findIndex(frame => frame.erased.length)")))
    assert page.locator("#output .erased").first.text_content() and page.text_content("#output").endswith(" pens.")


def test_a_mistyped_number_is_named_at_once_and_the_first_click_after_mending_it_counts(page, demo):
    error, place = page.locator("#error"), page.locator("#run").bounding_box()
    for name, typed, mended, message in [("temperature", "0,7", "0", "without a comma"), ("seed", "1e", "1", "seed")]:
        page.locator(f"#sampling-{name}").select_text()
        page.keyboard.type(typed)
        expect(error).to_contain_text(message)
        assert page.input_value(f"#sampling-{name}") == typed and page.locator("#run").bounding_box() == place
        before = demo.metrics()["forwards_total"]
        page.click("#run")
        expect(page.locator("#status")).to_have_text("failed")
        assert demo.metrics()["forwards_total"] == before
        page.locator(f"#sampling-{name}").select_text()
        page.keyboard.type(mended)
        assert error.is_hidden()
        page.click("#examples >> text=Books", delay=50)
        expect(page.locator("#output")).to_contain_text("#### 15")
        page.fill("#prompt", QUESTION)


def test_a_restart_shows_the_new_strategy_by_its_name_and_a_key_resets_nothing(browser, start):
    server = start("demo", "--device", "cpu").ready()
    port = server.http.base_url.port
    with browser.new_page() as page:
        page.goto(server.url)
        page.uncheck("#slow")
        page.fill("#prompt", QUESTION)
        page.fill("#sampling-seed", "7")
        page.fill("#option-accept_threshold", "0.3")
        server.close()
        flags = ["demo", "--device", "cpu", "--decoding-strategy", "multi_bd"]
        server = start(*flags, port=port).ready()
        page.click("#run")
        expect_answer(page, *chat(server))
        assert (page.input_value("#strategy"), page.input_value("#sampling-seed")) == ("multi_bd", "7")
        server.close()
        server = start(*flags, "--accept-threshold", 1, port=port, key="sesame").ready()
        page.fill("#option-accept_threshold", "0.3")
        page.click("#run")
        page.fill("#key", server.key)
        page.press("#key", "Enter")
        expect(page.locator("#login")).to_be_hidden()
        assert (page.input_value("#option-accept_threshold"), page.input_value("#sampling-seed")) == ("0.3", "7")
        page.click("#run")
        expect_answer(page, *chat(server, decoding_options={"accept_threshold": 0.3}))


def test_a_wrong_key_is_named_and_the_right_one_is_kept(browser, demo):
    with browser.new_page() as page:
        page.goto(demo.url)
        expect(page.locator("#key")).to_be_focused()
        assert page.is_hidden("#error")
        page.keyboard.type("wrong 钥\n")
        expect(page.locator("#error")).to_have_text("The server did not accept this key.")
        page.keyboard.type(f" {demo.key} ")
        page.click("text=Connect >> visible=true")
        expect(page.locator("#run")).to_be_visible()
        page.reload()
        expect(page.locator("#run")).to_be_visible()
        assert page.is_hidden("#login") and page.is_hidden("#error")


@pytest.mark.slow
def test_a_server_from_loading_until_it_dies_in_mid_stream(browser, start):
    server = start("demo", "--device", "cpu", held=True)
    with browser.new_page() as page:
        page.goto(server.url)
        expect(page.locator("#notice")).to_contain_text("The model is still loading.")
        assert page.is_hidden("#error") and page.is_hidden("#run")
        server.step()
        page.click("#run")
        server.step()
        expect(page.locator("#nfe")).to_have_text("1")
        server.close()
        expect(page.locator("#error")).to_contain_text("was lost before the answer ended")
        assert page.text_content("#status") == "failed" and page.text_content("#output")
        page.click("#run")
        expect(page.locator("#error")).to_contain_text("The server can't be reached.")
