"""Which text of a conversation counts, under templates with and without generation marks."""

import re
from datetime import date
from importlib.resources import files

import pytest
from support.chats import TEMPLATE, assistant, chat_tokenizer, user

from meshwright.data.chat.layouts import Conversation
from meshwright.data.chat.messages import RowError, messages_of
from meshwright.data.chat.template_files import template_source
from meshwright.data.chat.templates import ChatTemplate
from meshwright.errors import InputError

SPECIAL = r"<\|[^<>\s]*\|?>|<[a-z_]+\|>|<\uff5c[^<>]*>|</?s>|\[/?[A-Z_]+\]|<(?:start|end)_of_\w+>"
CHAT = [user("one"), assistant("ONE"), user("two"), assistant("TWO")]
SYSTEM = {"role": "system", "content": "rules"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "c"}}}
TOOLS = [
    {"type": "function", "function": {"name": "rain", "description": "d", "parameters": PARAMETERS}}
]
CALL = {"id": "abcdefghi", "function": {"name": "rain", "arguments": '{"city": "Oslo"}'}}
RESULT = {"role": "tool", "name": "rain", "tool_call_id": "abcdefghi", "content": "RESULT"}
WITH_CALL = [user("one"), assistant(None, tool_calls=[CALL]), RESULT, assistant("TWO")]


def template_of(source, **options):
    special = {*re.findall(SPECIAL, source), "</s>"}
    return ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}, special, **options)


def counted(source, messages=CHAT, first=0, **options):
    conversation = Conversation(messages_of(messages, "messages"), first, options)
    text, spans, _ = template_of(source).render(conversation)
    return [text[start:end] for start, end in spans]


def published(name):
    """TRL ships the templates of the common models."""
    pytest.importorskip("trl")
    return files("trl").joinpath(f"chat_templates/{name}.jinja").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        *((name, "<|im_end|>", "") for name in ("smollm2", "qwen2_5", "qwen2_5_vl", "phi4")),
        *((name, "<|eot_id|>", "") for name in ("llama3", "llama3_1", "llama3_2")),
        *((name, "<|end|>", "") for name in ("phi3", "phi3_5", "phi4_mini")),
        *((name, "<end_of_turn>", "") for name in ("gemma", "gemma3")),
        *((name, "</s>", "") for name in ("mistral", "mistral_v2", "mistral_v3", "llava_next")),
        ("smolvlm", "<end_of_utterance>", ""),
        ("gemma4", "<turn|>", ""),
        ("cohere", "<|END_OF_TURN_TOKEN|>", ""),
        ("cohere2", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", ""),
        ("deepseekv3", "<\uff5cend▁of▁sentence\uff5c>", ""),
        ("glm4moe", "<|user|>", ""),
        ("gptoss", "<|end|>", "TWO<|return|>"),
        ("qwen3", "<|im_end|>", "<think>\n\n</think>\n\nTWO<|im_end|>"),
    ],
)
def test_a_common_template_counts_each_answer_and_its_end_of_turn(name, first, last):
    found = [text.lstrip(" ") for text in counted(published(name))]
    assert found == ["ONE" + first, last or "TWO" + first]


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe", "gemma4"]
)
def test_a_tool_call_counts_and_its_result_does_not(name):
    call, answer = counted(published(name), [SYSTEM, *WITH_CALL], tools=TOOLS)
    assert "rain" in call and "Oslo" in call and "TWO" in answer
    assert not re.search("RESULT|rules|assistant|^ool_call", call + answer)


def test_generation_marks_are_followed_as_transformers_follows_them():
    tokenizer = chat_tokenizer(source := published("smollm2_training"))
    found = tokenizer.apply_chat_template(CHAT, return_assistant_tokens_mask=True)
    wanted = tokenizer.decode([id for id, on in zip(found.input_ids, found.assistant_masks) if on])
    assert "".join(counted(source)) == wanted == "ONE<|im_end|>\nTWO<|im_end|>\n"
    assert counted(source, first=2) == ["TWO<|im_end|>\n"]


@pytest.mark.parametrize(
    "text", ["same", "", " spaced\n", "<|im_start|>assistant\n", "a<|im_end|>b", "assistant", "{{"]
)
def test_the_words_of_a_message_do_not_move_its_span(text):
    assert counted(TEMPLATE, [user(text), assistant(text)] * 2) == [text + "<|im_end|>"] * 2


def test_turns_in_any_order():
    ends = ["A<|im_end|>", "B<|im_end|>"]
    assert counted(TEMPLATE, [assistant("A"), user("x"), assistant("B"), user("y")]) == ends
    in_a_row = [SYSTEM, user("x"), user("y"), assistant("A"), assistant("B")]
    assert counted(TEMPLATE, in_a_row) == ends
    assert counted(TEMPLATE, in_a_row, first=4) == ends[1:]


def test_a_template_with_no_end_of_turn_gets_the_end_of_text():
    source = (
        "{% for m in messages %}### {{ m.role }}: {{ m.content + '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}### assistant: {% endif %}"
    )
    assert counted(source) == ["ONE\n", "TWO\n</s>"]


def test_the_built_in_template_renders_tools_and_ends_turns_with_one_token():
    source = template_source(chat_tokenizer(None), None, "chatml")
    call = '<tool_call>\n{"name": "rain", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
    assert counted(source, WITH_CALL, tools=TOOLS) == [call, "TWO<|im_end|>"]
    assert counted(template_source(chat_tokenizer(None, ()), None, "chatml"))[0] == "ONE</s>"


@pytest.mark.parametrize(
    ("source", "messages", "options", "cause"),
    [
        (TEMPLATE, WITH_CALL, {}, "calls the tool rain, which the chat template leaves out"),
        (TEMPLATE, CHAT, {"tools": TOOLS}, 'has "tools", which the chat template leaves out'),
        (
            TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            [SYSTEM, *CHAT],
            {},
            "has a system message that the chat template leaves out",
        ),
        (
            "{{ raise_exception('no system') if messages[0].role == 'system' }}" + TEMPLATE,
            [SYSTEM, *CHAT],
            {},
            r"refused by the chat template \(no system\)",
        ),
    ],
)
def test_what_a_template_would_leave_out_is_refused(source, messages, options, cause):
    with pytest.raises(RowError, match=f"{cause}.*chatml"):
        counted(source, messages, **options)


@pytest.mark.parametrize("source", ["{% for", "the same for all"])
def test_a_broken_template_is_refused(source):
    with pytest.raises(InputError, match="cannot render four plain messages"):
        template_of(source)


def test_a_template_prints_the_given_date():
    template = template_of("{{ strftime_now('%d %b %Y') }}" + TEMPLATE, today=date(2020, 2, 3))
    assert template.render(Conversation(CHAT)).text.startswith("03 Feb 2020<|im_start|>")


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("deepseek_r1_distill", assistant("<think>\nWHY\n</think>\n\nTWO")),
        ("smollm2", assistant("TWO", reasoning_content="WHY")),
    ],
)
def test_lost_reasoning_is_refused_in_the_last_answer_and_noted_in_an_earlier_one(name, answer):
    with pytest.raises(RowError, match="reasoning in its last answer"):
        counted(published(name), [user("one"), answer])
    conversation = Conversation([user("one"), answer, *CHAT[2:]])
    assert template_of(published(name)).render(conversation).is_shortened
    assert (
        not template_of(published("qwen3")).render(Conversation([user("a"), answer])).is_shortened
    )


@pytest.mark.parametrize("key", ["weight", "train", "loss"])
def test_an_answer_may_be_context(key):
    assert counted(TEMPLATE, [user("x"), assistant("A", **{key: False}), *CHAT[2:]]) == [
        "TWO<|im_end|>"
    ]
