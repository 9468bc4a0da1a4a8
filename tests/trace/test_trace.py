import json
import re

import pytest
from playwright.sync_api import expect

from diffulex import SamplingParams, UsageError
from diffulex.cli import main
from diffulex.contract.outputs import Output
from diffulex.contract.sequence import Write
from diffulex.trace import to_record, write_html
from support import ROOT, answer, checkpoint, engine_of, load, script

MARKUP = "</script><img src=x onerror=window.hacked=1>"

# As the first release wrote it. Every later one must open it.
FORMAT_1 = {
    "format": 1,
    "prompt": MARKUP,
    "text": "a<b>",
    "visible_tokens": 2,
    "finish_reason": "eos",
    "nfe": 3,
    "pieces": {"1": "a", "2": "<b>", "3": "x", "9": "<eos>"},
    "writes": [
        dict(
            zip(("step", "offset", "token", "how", "confidence", "runner_up", "runner_up_confidence"), row, strict=True)
        )
        for row in [
            (1, 1, 3, "forced", 0.4, 2, 0.3),
            (2, 0, 1, "accepted", 0.95, 3, 0.01),
            (2, 2, 9, "accepted", None, None, None),
            (3, 1, 2, "edited", 0.97, 3, 0.02),
        ]
    ],
}


def test_each_token_keeps_its_step_confidence_runner_up_and_reason():
    llm = script(load("sdar"), lambda row: {64: 0.95, 65: 0.03} if row == 5 else {66: 0.5, 64: 0.2})
    output = llm.generate([[1] * 4], SamplingParams(0, 2, trace=True))[0]
    assert output.trace == [
        (1, 1, 64, "accepted", pytest.approx(0.95, abs=1e-3), 65, pytest.approx(0.03, abs=1e-3)),
        (2, 0, 66, "forced", pytest.approx(0.5, abs=1e-3), 64, pytest.approx(0.2, abs=1e-3)),
    ]
    record = json.loads(json.dumps(to_record(output, llm.tokenizer, "hi")))
    assert record.keys() == FORMAT_1.keys() | {"steps", "holes", "given", "joined", "counters", "divergences"}
    assert record["writes"][0].keys() == FORMAT_1["writes"][0].keys()
    assert record["pieces"] == {"64": "a", "65": "b", "66": "c"}


def test_tracing_changes_no_token_and_asks_for_nothing_when_off():
    llm = load("sdar")
    sampler, asked = engine_of(llm).sampler, []
    table = sampler.table
    sampler.table = lambda draws, positions: asked.extend(draws) or table(draws, positions)
    plain = llm.generate(["hi"], SamplingParams(0, 16))[0]
    assert plain.trace is None and {draw.wants.top_k for draw in asked} == {0}
    assert answer(llm.generate(["hi"], SamplingParams(0, 16, trace=True))[0]) == answer(plain)
    with pytest.raises(UsageError, match="trace=True"):
        to_record(plain, llm.tokenizer, "hi")


def test_a_later_format_is_refused(tmp_path):
    with pytest.raises(UsageError, match="format 2"):
        write_html({**FORMAT_1, "format": 2}, tmp_path / "trace.html")


def test_the_page_replays_a_stored_trace(browser, tmp_path):
    write_html(FORMAT_1, tmp_path / "trace.html")
    page, urls, errors = browser.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((tmp_path / "trace.html").as_uri())
    assert page.text_content("#prompt") == MARKUP and page.evaluate("window.hacked") is None
    for step, text in enumerate(["░░░", "░x░", "ax<eos>", "a<b><eos>"]):
        page.fill("#step", str(step))
        assert page.text_content("#text") == text
    page.hover("#text .edited")
    assert page.text_content("#details").splitlines()[1:] == [
        'step 3: "<b>" with confidence 0.970, edited; runner-up "x" with confidence 0.020',
        'step 1: "x" with confidence 0.400, forced; runner-up "<b>" with confidence 0.300',
    ]
    page.fill("#step", "1")
    page.click("#play")
    expect(page.locator("#at")).to_have_text("step 3 of 3")
    assert page.locator("#order rect").count() == 4 and len(urls) == 1 and not errors


def test_generate_writes_the_page(browser, tmp_path):
    path = tmp_path / "trace.html"
    assert main(["generate", "hi", "--model", checkpoint("sdar"), "--max-tokens", "5", "--trace", str(path)]) == 0
    page = browser.new_page()
    page.goto(path.as_uri())
    assert page.text_content("#summary").startswith("5 tokens in")


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a record's page on a phone's screen. No script may fail, and nothing may be wider than the screen."""
    page, errors = browser.new_page(viewport={"width": 360, "height": 640}), []
    page.on("pageerror", lambda error: errors.append(error))

    def open_record(record):
        write_html(json.loads(json.dumps(record)), tmp_path / "trace.html")
        page.goto((tmp_path / "trace.html").as_uri())
        return page

    yield open_record
    assert errors == [] and page.evaluate("document.documentElement.scrollWidth") <= 360
    page.close()


def test_a_trace_from_a_run_of_the_first_release_opens(opened):
    record = json.loads((ROOT / "tests/release/0.1.0/run/traces.jsonl").read_text().splitlines()[0])
    page = opened(record)
    assert page.text_content("#at") == f"step {record['nfe']} of {record['nfe']}"
    assert page.text_content("#text").replace("↵", "").startswith(record["text"])


def test_tokens_are_reached_by_keyboard_and_pinned_and_their_details_stay_in_view(opened):
    writes = [FORMAT_1["writes"][1] | {"offset": offset} for offset in range(1500)]
    page = opened(FORMAT_1 | {"writes": writes, "visible_tokens": 1500})
    details = page.locator("#details")
    page.focus("#colour")
    for key, offset in [("Tab", 0), ("End", 1499), ("Home", 0), ("ArrowRight", 1)]:
        page.keyboard.press(key)
        assert details.text_content().startswith(f"Position {offset}\n")
        expect(details).to_be_in_viewport(ratio=0.99)
    page.keyboard.press("Enter")
    page.locator(".token").nth(5).hover()
    assert details.text_content().startswith("Position 1 (pinned")
    page.locator(".token").nth(6).click()
    assert details.text_content().startswith("Position 6 (pinned")
    page.keyboard.press("Escape")
    page.locator(".token").nth(7).hover()
    assert details.text_content().startswith("Position 7\n")
    assert all(label.bounding_box()["height"] >= 14 for label in page.locator("#order text").all())
    page.select_option("#colour", "confidence")
    assert page.text_content("#low").startswith("Confidence")


def test_the_details_show_a_whole_history_and_start_at_the_top_for_each_token(opened):
    writes = [FORMAT_1["writes"][3] | {"step": step, "offset": at} for step in range(1, 8) for at in (0, 1)]
    page = opened(FORMAT_1 | {"writes": writes, "nfe": 7})
    details, tokens = page.locator("#details"), page.locator(".token")
    tokens.first.focus()
    assert details.evaluate("box => (box.scrollTop = 50, box.scrollTop)") == 50  # on a phone the lines wrap
    page.keyboard.press("ArrowRight")
    assert details.text_content().startswith("Position 1\nstep 7:") and details.evaluate("box => box.scrollTop") == 0
    page.set_viewport_size({"width": 1280, "height": 720})
    assert details.evaluate("box => box.scrollHeight <= box.clientHeight")
    page.set_viewport_size({"width": 360, "height": 640})


def test_a_step_redraws_only_what_it_changes_and_gives_what_redrawing_all_gives(opened):
    writes = [FORMAT_1["writes"][1] | {"step": 1 + offset // 3, "offset": offset} for offset in range(300)]
    writes += [FORMAT_1["writes"][3] | {"step": 101, "offset": 5, "how": "erased"}]
    page = opened(FORMAT_1 | {"writes": writes, "visible_tokens": 290, "nfe": 101})
    page.fill("#step", "50")
    touched = page.evaluate("""() => {
        const watch = new MutationObserver(() => {});
        for (const id of ["text", "order"]) watch.observe($(id), {subtree: true, attributes: true, childList: true});
        $("step").stepUp();
        $("step").oninput();
        return new Set(watch.takeRecords().map(each => each.target)).size;
    }""")
    assert 6 <= touched <= 12  # the tokens and the marks of two steps
    for step in (51, 7, 101, 100, 0):
        page.fill("#step", str(step))
        drawn = [page.inner_html(part) for part in ("#text", "#order")]
        page.dispatch_event("#colour", "change")
        assert [page.inner_html(part) for part in ("#text", "#order")] == drawn


def test_erased_tokens_and_holes_show_among_the_given_text_and_steps_beside_forwards(opened):
    llm, prompt = load("llada"), ["Tom", None, None, " has", None, "."]
    [output] = llm.generate([prompt], SamplingParams(0, trace=True, decoding_strategy="semi_ar"))
    x, y = llm.tokenizer.convert_tokens_to_ids(["x", "y"])
    rows = [(1, 1, x, "accepted"), (2, 1, x, "erased"), (2, 0, y, "accepted"), (3, 1, y, "forced")]
    output.trace, output.steps, output.nfe = [Write(*row, None, None, None) for row in rows], 3, 2
    page = opened(to_record(output, llm.tokenizer, prompt))
    assert page.text_content("#prompt") == "Tom░░ has░."
    assert "in 3 steps and 2 forwards" in page.text_content("#summary") and "Erased: 1" in page.text_content("#summary")
    assert page.text_content("#text").endswith("Tomyy has░.") and page.text_content("#text .redone") == "y"
    page.fill("#step", "2")
    assert page.text_content("#text .erased") == "x"
    page.fill("#step", "0")
    assert page.text_content("#text").endswith("Tom░░ has░.")


def test_a_character_of_several_tokens_shows_once_it_is_whole(opened):
    tokenizer, text = load("sdar").tokenizer, "a你好🙂b"
    ids = tokenizer.encode(text, add_special_tokens=False)
    trace = [Write(offset + 1, offset, token, "accepted", 0.9, None, None) for offset, token in enumerate(ids)]
    page = opened(to_record(Output(0, 1, text, ids, "length", nfe=12, steps=12, trace=trace), tokenizer, "hi"))
    assert len(ids) == 12 and page.text_content("#text") == text
    page.locator(".token").nth(2).focus()
    assert 'a part of "你"' in page.text_content("#details") and f"(id {ids[2]})" in page.text_content("#details")
    page.fill("#step", "5")
    assert page.text_content("#text") == "a你\ufffd" + "░" * 7


def test_the_page_shows_each_steps_distance_from_the_exact_forward(opened):
    assert not opened(FORMAT_1).is_visible("#compared")
    steps = [
        {"step": step, "kl": kl, "agreement": share} for step, kl, share in [(1, 0, 1), (2, 0.5, 0.25), (3, 0.25, 1)]
    ]
    page = opened(FORMAT_1 | {"divergences": steps, "counters": {MARKUP: 2}})
    assert page.text_content("#summary").endswith(f"{MARKUP}: 2.") and page.evaluate("window.hacked") is None
    assert re.findall("v([-0-9]+)", page.get_attribute("#distances .kl", "d")) == ["0", "-68", "-34"]
    page.click("#distances")  # in its middle
    assert page.text_content("#at") == "step 2 of 3"
    assert page.text_content("#distance") == "Step 2: KL 0.5000 nats, 25% equal top tokens."
    page.locator(".token").first.focus()
    assert page.text_content("#details").endswith("the step has KL 0.5000 nats, 25% equal top tokens")
