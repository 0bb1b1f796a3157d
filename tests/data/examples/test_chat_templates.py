from datetime import datetime
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

from llama_small.config.tuning_settings import Fields
from llama_small.data.examples.selected import with_template
from llama_small.tokenizer.chat import Chat, LostTextError
from llama_small.tokenizer.loading import as_json
from llama_small.tokenizer.templates import FIXED_DATE

NO_THOUGHTS = "{{ m.content.split('</think>')[-1] }}"


def template(content="{{ m.content }}", asks="", closes=""):
    turns = "{% for m in messages %}[{{ m.role }}]" + content + "</s>\n{% endfor %}"
    return turns + "{% if add_generation_prompt %}[assistant]" + asks + "{% else %}" + closes + "{% endif %}"


ORDINARY = template()
CLOSING_MARKER = template(closes="<unk>")
OPENS_THINKING = template(NO_THOUGHTS, asks="<think>\n")
LAST_TURN_THINKS = template(
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}"
)
SYSTEM_BEFORE_LAST_TURN = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{% if loop.last %}{{ messages[0].content }}"
    "{% endif %}{{ m.content }}[/INST]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)


def conversation(**first_response):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One?"},
        {"role": "assistant", "content": "No.", **first_response},
        {"role": "user", "content": "Two?"},
        {"role": "assistant", "content": "Yes."},
    ]


def oracle(tokenizer):
    Path("tokenizer.json").write_text(tokenizer.definition)
    return PreTrainedTokenizerFast(
        tokenizer_file="tokenizer.json", chat_template=tokenizer.chat_template, **tokenizer.roles
    )


@pytest.mark.parametrize(
    ("jinja", "first_response", "sequences", "responses"),
    [
        (ORDINARY, {}, 1, ["No.", "Yes."]),
        (CLOSING_MARKER, {}, 1, ["No.", "Yes."]),
        (SYSTEM_BEFORE_LAST_TURN, {}, 2, [" No.", " Yes."]),
        (LAST_TURN_THINKS, {"reasoning_content": "Hm"}, 2, ["<think>Hm</think>No.", "<think></think>Yes."]),
        (OPENS_THINKING, {"content": "<think>\nHm</think>No."}, 2, ["Hm</think>No.", "Yes."]),
        (template(NO_THOUGHTS), {"content": "<think>Hm</think>No."}, 2, ["<think>Hm</think>No.", "Yes."]),
    ],
    ids=[
        "ordinary",
        "closing-marker",
        "moving-system",
        "last-turn-thinks",
        "opens-thinking",
        "strips-thinking",
    ],
)
def test_each_response_follows_the_prompt_that_transformers_gives_it(
    tokenizer, jinja, first_response, sequences, responses
):
    tokenizer = as_json(tokenizer).with_template(jinja)
    messages = conversation(**first_response)
    chat = Chat(tokenizer)
    parts = chat.sequences(messages, [2, 4])
    assert len(parts) == sequences
    assert [part.text for one in parts for part in one if part.is_response] == [r + "</s>" for r in responses]
    prompts = [
        ids[:place]
        for ids, is_response in chat.encode(parts)
        for place in range(1, len(ids))
        if is_response[place] and not is_response[place - 1]
    ]
    theirs = oracle(tokenizer)
    assert prompts == [
        theirs.apply_chat_template(messages[:n], add_generation_prompt=True).input_ids for n in (2, 4)
    ]


@pytest.mark.parametrize(
    ("jinja", "lost"),
    [
        (ORDINARY, "reasoning_content"),
        (LAST_TURN_THINKS.replace("messages", "messages[1:]"), "system message"),
    ],
)
def test_a_template_may_not_lose_a_part_of_the_conversation(tokenizer, jinja, lost):
    with pytest.raises(LostTextError, match=lost):
        Chat(as_json(tokenizer).with_template(jinja)).sequences(conversation(reasoning_content="Hm"), [2, 4])


def test_a_template_may_reword_a_prompt(tokenizer):
    jinja = template("{{ m.content if m.role == 'assistant' else m.content | upper }}")
    (parts,) = Chat(as_json(tokenizer).with_template(jinja)).sequences(conversation(), [2, 4])
    assert "BE BRIEF." in parts[0].text


def test_a_jinja_file_with_a_date_is_trained_on_and_saved_with_one_date(tokenizer):
    Path("dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + ORDINARY)
    tokenizer = with_template(as_json(tokenizer), None, Fields(), "dated.jinja")
    messages = conversation()[:3]
    (parts,) = Chat(tokenizer, datetime(2031, 5, 6)).sequences(messages, [2])
    theirs = oracle(tokenizer).apply_chat_template(messages[:2], add_generation_prompt=True, tokenize=False)
    assert (
        parts[0].text == theirs == f"{FIXED_DATE:%d %b %Y}[system]Be brief.</s>\n[user]One?</s>\n[assistant]"
    )
