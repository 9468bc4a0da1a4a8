import pytest

from diffulex.cli import main
from support import adapter, checkpoint
from support.updates import OPTIONS, PROMPT, own_answer


@pytest.mark.slow
def test_a_request_picks_an_adapter_by_its_model(start):
    flags = [word for name, value in OPTIONS.items() for word in (f"--{name.replace('_', '-')}", value)]
    modules = [f"{name}={adapter(name)}" for name in ("dream-qv", "dream-d2f")]
    server = start(checkpoint("dream"), *flags, "--served-model-name", "base", "--lora-modules", *modules).ready()
    listed = server.http.get("/v1/models")
    assert [(each["id"], each.get("parent")) for each in listed.json()["data"]] == [
        ("base", None),
        ("dream-qv", "base"),
        ("dream-d2f", "base"),
    ]
    assert adapter("dream-qv") not in listed.text
    request = {"prompt": PROMPT, "temperature": 0, "max_tokens": 6}
    for model, name in {"base": None, None: None, "dream-qv": "dream-qv", "dream-d2f": "dream-d2f"}.items():
        assert server.post("/generate", model=model, **request).json()["token_ids"] == own_answer(name)[:6]
        assert server.post("/v1/completions", model=model, **request).json()["model"] == (name or "base")
    assert server.post("/v1/completions", model=adapter("dream-qv"), **request).status_code == 404
    assert server.post("/v1/completions", adapter="dream-qv", **request).status_code == 400


@pytest.mark.parametrize(("words", "message"), [(["a"], "NAME=PATH"), (["a=x", "a=y"], "'a'"), (["demo=x"], "'demo'")])
def test_faulty_flags_are_named(words, message, capsys):
    assert main(["serve", "demo", "--lora-modules", *words]) != 0
    assert message in capsys.readouterr().err
