import json

import pytest
from playwright.sync_api import expect

from diffulex import SamplingParams, UsageError
from diffulex.cli import main
from diffulex.trace import to_record, write_html
from support import answer, checkpoint, engine_of, load, script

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
    assert record.keys() == FORMAT_1.keys() | {"steps", "holes", "given"}
    assert record["writes"][0].keys() == FORMAT_1["writes"][0].keys()
    assert record["pieces"] == {"64": "a", "65": "b", "66": "c"}


def test_tracing_changes_no_token_and_asks_for_nothing_when_off():
    llm = load("sdar")
    sampler, asked = engine_of(llm).sampler, []
    predict = sampler.predict
    sampler.predict = lambda runner, hidden, draws: asked.extend(draws) or predict(runner, hidden, draws)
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
    assert 'step 1: "x" 0.400, forced; runner-up "<b>" 0.300\nstep 3: "<b>" 0.970, edited' in page.text_content(
        "#details"
    )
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
