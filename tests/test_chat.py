"""Whatever a chat request says reaches the prompt or is refused by name. transformers gives the right prompts."""

import itertools
import json
import re

import pytest
from transformers import PreTrainedTokenizerFast

from diffulex import DiffulexWarning, SamplingParams, UsageError
from diffulex.text.chat import ChatOptions, ChatTemplate
from support import OUTSIDE_DATA, checkpoint, load

PUBLISHED = ["LLaDA-8B-Instruct", "LLaDA-1.5", "LLaDA2.0-mini", "SDAR-4B-Chat", "SDAR-8B-Chat"]
OPENING = "{% if add_generation_prompt %}[assistant]{% endif %}"


def loop(body, before=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + OPENING


LINE = "[{{ m.role }}]{{ m.content }};"
OWN = {
    "any role": loop(LINE),
    "three roles": loop("{% if m.role in ['system', 'user', 'assistant'] %}" + LINE + "{% endif %}"),
    "system first": loop("{% if m.role in ['user', 'assistant'] or loop.first %}" + LINE + "{% endif %}"),
    "last two": loop("{% if loop.revindex <= 2 %}" + LINE + "{% endif %}"),
    "everything": loop("{{ m | tojson }}{{ m.content }}", "{{ tools | tojson }}{{ documents | tojson }}{{ mood }}"),
}
TOOL = {
    "type": "function",
    "function": {
        "name": "toolname",
        "description": "tooldescription",
        "parameters": {"type": "object", "properties": {"toolparameter": {"type": "integer", "minimum": 4711}}},
    },
}


def say(role, content="Hi", **more):
    return {"role": role, "content": content, **more}


def call(id="c1", name="add", arguments='{"a": 1}'):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


USER, ANSWER = say("user"), say("assistant", "Yes")


def published(name):
    folder = OUTSIDE_DATA / "published" / name
    if not folder.is_dir():
        pytest.skip("needs the published checkpoints' tokenizer files")
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text()
    return json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]


@pytest.fixture(params=[*PUBLISHED, *OWN])
def source(request):
    return OWN.get(request.param) or published(request.param)


@pytest.fixture(scope="module")
def tokenizer():
    return PreTrainedTokenizerFast.from_pretrained(checkpoint("sdar"))


@pytest.fixture
def ours(tokenizer):
    def prompt(source, messages, **options):
        return tokenizer.decode(ChatTemplate(tokenizer, source).encode_all([messages], ChatOptions(**options))[0])

    return prompt


@pytest.fixture
def theirs(tokenizer):
    def prompt(source, messages, chat_template_kwargs=None, **options):
        options = {"add_generation_prompt": not options.get("continue_final_message")} | options
        variables = chat_template_kwargs or {}
        return tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options, **variables)

    return prompt


def refused(name):
    return pytest.raises(UsageError, match=re.escape(name))


@pytest.mark.slow
def test_each_role_in_each_position(ours, theirs, source):
    roles = ["system", "developer", "user", "assistant", "tool", "function"]
    for order in itertools.chain.from_iterable(itertools.product(roles, repeat=length) for length in (1, 2, 3)):
        messages = [say(role, f"text{index}") for index, role in enumerate(order)]
        if "text0" not in theirs(source, [say("developer", "text0"), USER]):
            meant = [each | {"role": each["role"].replace("developer", "system")} for each in messages]
        else:
            meant = messages
        expected = theirs(source, meant)
        if missing := [index for index in range(len(order)) if f"text{index}" not in expected]:
            with refused(f"messages[{missing[0]}].content"):
                ours(source, messages)
        else:
            assert ours(source, messages) == expected


CALLING = [USER, say("assistant", "", tool_calls=[call(name="WORD", arguments={"a": 1})])]
PARTS = {
    "messages[0].name": {"messages": [say("user", name="WORD")]},
    "messages[1].name": {"messages": [USER, say("assistant", name="WORD"), USER]},
    "messages[1].refusal": {"messages": [USER, say("assistant", "", refusal="WORD"), USER]},
    "messages[1].function_call": {"messages": [USER, say("assistant", "", function_call={"name": "WORD"}), USER]},
    "messages[1].tool_calls": {"messages": CALLING},
    "messages[0].tool_calls": {"messages": [say("user", tool_calls=CALLING[1]["tool_calls"])]},
    "tools": {"messages": [USER], "tools": [TOOL]},
    "documents": {"messages": [USER], "documents": [{"title": "WORD", "text": "WORD"}]},
    "chat_template_kwargs.mood": {"messages": [USER], "chat_template_kwargs": {"mood": "WORD"}},
    "chat_template_kwargs.thinking_option": {"messages": [USER], "chat_template_kwargs": {"thinking_option": "WORD"}},
}


@pytest.mark.parametrize("name", PARTS)
def test_each_part_reaches_the_prompt_or_is_named(ours, theirs, source, name):
    request = PARTS[name]
    expected = theirs(source, **request)
    if source == OWN["last two"] and len(request["messages"]) > 2:
        name = "messages[0].content"
    elif "WORD" in expected or "4711" in expected:
        assert ours(source, **request) == expected
        return
    with refused(name):
        ours(source, **request)


@pytest.mark.parametrize("name", ["LLaDA2.0-mini", "SDAR-8B-Chat"])
def test_a_tool_exchange_as_openais_client_echoes_it(ours, theirs, name):
    source, blanks = published(name), {"refusal": None, "annotations": [], "audio": None, "function_call": None}
    calls = [call("c1") | {"index": 0}, call("c2", "sub") | {"index": 1}]
    asking = say("assistant", "", tool_calls=calls, reasoning_content="Hm.", reasoning="Hm.", **blanks)
    results = [say("tool", "3", tool_call_id="c1", name="add"), say("tool", "4", tool_call_id="c2")]
    assert ours(source, [USER, asking | {"content": None}, *results], tools=[TOOL]) == theirs(
        source, [USER, asking, *results], tools=[TOOL]
    )
    wrapped = [USER, say("assistant", "<think>\nHm.\n</think>\n\nYes"), say("user", "<tool_response>3</tool_response>")]
    assert ours(source, wrapped) == theirs(source, wrapped)
    thoughtless = [USER, say("assistant", "<think>\n\n</think>\n\nYes"), USER]
    assert ours(source, thoughtless) == theirs(source, thoughtless)


def test_results_may_come_in_any_order_where_their_ids_are_shown(ours, theirs):
    messages = [USER, say("assistant", "", tool_calls=[call("c1", arguments={}), call("c2", arguments={})])]
    messages += [say("tool", "4", tool_call_id="c2"), say("tool", "3", tool_call_id="c1")]
    assert ours(OWN["everything"], messages) == theirs(OWN["everything"], messages)


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_content_parts_are_joined_in_every_role(ours, name, role):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two", "cache_control": {"type": "ephemeral"}}]
    source = published(name)
    assert ours(source, [say(role, parts), USER]) == ours(source, [say(role, "one\ntwo"), USER])


def test_templates_that_read_parts_only_in_part(ours):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    users = "{% if m.role == 'user' and m.content is not string %}{{ m.content | map(attribute='text') | join('+') }}"
    source = loop(users + "{% else %}{{ m.content }}{% endif %};")
    assert ours(source, [say("system", parts), say("user", parts)]) == "one\ntwo;one+two;[assistant]"
    assert ours(loop("{{ m.content[0].text }}"), [USER]) == "Hi[assistant]"
    with refused("messages[0].content[1].text"):
        ours(loop("{{ m.content[0].text }}"), [say("user", parts)])


def test_a_developer_is_the_system_unless_the_template_knows_better(ours):
    messages = [say("developer", "Be brief."), USER]
    raising = loop("{% if m.role not in ['system', 'user'] %}{{ raise_exception('No.') }}{% endif %}" + LINE)
    assert ours(raising, messages) == "[system]Be brief.;[user]Hi;[assistant]"
    lumping = loop("{{ {'system': 'S', 'user': 'U'}.get(m.role, 'A') }}:{{ m.content }};")
    assert ours(lumping, messages) == "S:Be brief.;U:Hi;[assistant]"
    assert ours(OWN["any role"], messages) == "[developer]Be brief.;[user]Hi;[assistant]"
    with refused("'critic'"):
        ours(raising, [say("critic"), USER])


@pytest.mark.parametrize(
    ("shown", "kept", "lost"),
    [
        ("{{ m.content[:20] }}", "A short one.", "A text that runs well past the limit."),
        ("{{ m.content.split('\n')[0] }}", "One line.\n", "One line.\nAnother."),
        ("{{ m.content if not m.content.startswith('#') }}", "No. #1", "# Heading"),
        ("{{ m.content | trim | tojson(ensure_ascii=true) if '<x>' not in m.content }}", ' "日本"\n<y> ', "<x>"),
    ],
)
def test_a_text_that_is_cut_or_skipped_for_what_it_holds(ours, theirs, shown, kept, lost):
    assert ours(loop(shown), [say("user", kept)]) == theirs(loop(shown), [say("user", kept)])
    with refused("messages[0].content"):
        ours(loop(shown), [say("user", lost)])


def test_a_dropped_text_is_found_although_another_message_repeats_it(ours):
    with refused("messages[1].content"):
        ours(OWN["system first"], [USER, say("system"), USER])


@pytest.mark.parametrize(
    "thinking",
    [say("assistant", reasoning_content="Hm."), say("assistant", "<think>\nHm.\n</think>\n\nYes")],
    ids=["apart", "inline"],
)
def test_a_template_may_drop_earlier_reasoning(ours, theirs, source, thinking):
    assert ours(source, [thinking, USER]) == theirs(source, [thinking, USER])
    for cut in ("m.content.split('</think>')[-1] | upper", "m.content.split('<think>')[0]"):
        assert ours(loop("{{ CUT }}".replace("CUT", cut)), [USER, thinking, USER]).count("Hm.") == 0


def test_keys_and_variables_that_steer_without_being_printed(ours, theirs):
    source = loop(
        "{{ '!' if m.loud }}{{ '~' if m.channel == 'aside' }}" + LINE,
        "{%- generation %}{% endgeneration %}"
        "{{ 'Hurry.' if effort == 'low' }}{{ 'Think.' if budget is defined and budget > 100 }}",
    )
    request = {"messages": [say("user", loud=True, channel="aside")]}
    for variables in ({"effort": "low", "budget": 500}, {"effort": "high", "budget": 5, "unset": None}):
        request["chat_template_kwargs"] = variables
        assert ours(source, **request) == theirs(source, **request)


@pytest.mark.parametrize("thinks", [True, False])
def test_enable_thinking_under_the_published_templates(ours, theirs, thinks):
    sdar, variables = published("SDAR-8B-Chat"), {"chat_template_kwargs": {"enable_thinking": thinks}}
    for request in ({"messages": [USER]}, {"messages": [USER, ANSWER], "continue_final_message": True}):
        assert ours(sdar, **request, **variables) == theirs(sdar, **request, **variables)
    for name in ("LLaDA2.0-mini", "LLaDA-8B-Instruct"):
        with refused("chat_template_kwargs.enable_thinking"):
            ours(published(name), [USER], **variables)


@pytest.mark.parametrize("text", ["The answer is", "The answer is ", ""])
def test_a_final_assistant_message(ours, theirs, source, text):
    messages = [USER, say("assistant", text)]
    for options in ({}, {"continue_final_message": True}):
        assert ours(source, messages, **options) == theirs(source, messages, **options)
    closed = theirs(source, messages, add_generation_prompt=False)
    if closed == theirs(source, messages):
        with refused("add_generation_prompt"):
            ours(source, messages, add_generation_prompt=False)
    else:
        assert ours(source, messages, add_generation_prompt=False) == closed


def test_add_generation_prompt_where_the_template_never_reads_it(ours):
    without = OWN["any role"].removesuffix(OPENING)
    assert ours(without, [USER], add_generation_prompt=False) == "[user]Hi;"
    with refused("add_generation_prompt"):
        ours(without + "[assistant]", [USER], add_generation_prompt=False)


def test_a_loss_can_be_allowed_and_is_then_a_warning(ours, tokenizer):
    with pytest.warns(DiffulexWarning, match=r"messages\[0\].name"):
        assert ours(OWN["any role"], [say("user", name="Tom")], allow_dropped_parts=True) == "[user]Hi;[assistant]"
    with pytest.warns(DiffulexWarning, match="chat_template_kwargs.mood"):
        ChatTemplate(tokenizer).render([USER], variables={"mood": "glad"})


def add(a: int) -> int:
    """Add one.

    Args:
        a: A number.
    """


@pytest.fixture(scope="module")
def llm():
    with load("sdar") as engine:
        yield engine


@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"chat_template": OWN["everything"], "tools": [add], "documents": [{"title": "T", "text": "x"}]},
    ],
)
def test_the_library_takes_transformers_options(llm, tokenizer, options):
    arguments = {"add_generation_prompt": "continue_final_message" not in options} | options
    ids, params = tokenizer.apply_chat_template([USER, ANSWER], **arguments)["input_ids"], SamplingParams(0, 6)
    (output,), (expected,) = llm.chat([USER, ANSWER], params, **options), llm.generate([ids], params)
    assert (output.prompt_tokens, output.token_ids) == (len(ids), expected.token_ids)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt cannot be true"),
        ({"documents": ["text"]}, "documents must be"),
        ({"tools": [lambda a: a]}, "tools has a function"),
        ({"chat_template_kwargs": ["mood"]}, "chat_template_kwargs must be"),
        ({"chat_template": "template.jinja"}, "Conversation 0: The chat template ignores messages[0].content"),
        ({}, "Conversation 1: The chat template ignores messages[0].name"),
    ],
)
def test_the_library_names_what_it_refuses(llm, options, message):
    with refused(message):
        llm.chat([[USER], [say("user", name="Tom")]], **options)
