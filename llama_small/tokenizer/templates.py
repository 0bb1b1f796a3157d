"""Chat templates in Jinja, as transformers has them: our own, and those made from a user's prompt file."""

import json
import re
from datetime import datetime
from pathlib import Path

from llama_small import storage
from llama_small.errors import UserError

# What a template takes for today, so that a run has the same tokens on whichever day it starts or resumes.
FIXED_DATE = datetime(2025, 1, 1)
TODAY = re.compile(r"""\bstrftime_now\(\s*(['"])([^'"]*)\1\s*\)""")


def with_fixed_date(template: str) -> str:
    """The date is written into the template, so that the model is later prompted as it was trained."""
    return TODAY.sub(lambda call: call[1] + FIXED_DATE.strftime(call[2]) + call[1], template)


def turn_template(adds_bos: bool) -> str:
    """Headed turns. A response starts on a new line, where a token is least likely to span the border."""
    return _start(adds_bos) + (
        "{% for message in messages %}"
        "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
        "{% if message['input'] %}{{ '\\n\\n' + message['input'] }}{% endif %}"
        "{{ eos_token + '\\n' if message['role'] == 'assistant' else '\\n\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
    )


def bare_template(adds_bos: bool) -> str:
    """A completion follows its prompt directly."""
    return _around_user(adds_bos, "{{ message['content'] }}")


def template_from_file(path: Path, adds_bos: bool) -> str:
    """Jinja, or a JSON object of prompts."""
    if not path.is_file():
        raise UserError(f"--template: no file at {path}.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        raise UserError(f"--template: {path} is not UTF-8 text. Save it as UTF-8.") from None
    is_json = path.suffix.lower() == ".json" or re.match(r'\s*\{\s*"', text)
    return _from_prompts(path, adds_bos) if is_json else text


def _from_prompts(path: Path, adds_bos: bool) -> str:
    """The prompts have {instruction} and {input} in them. Other braces are text."""
    prompts = storage.read_json(path)
    expressions = []
    values = {"{instruction}": "message['content']", "{input}": "message['input']"}
    for key, wanted in [("prompt_inputs", [*values]), ("prompt_noinputs", ["{instruction}"])]:
        prompt = prompts.get(key)
        if not isinstance(prompt, str) or {name for name in values if name in prompt} != set(wanted):
            raise UserError(f'{path} needs "{key}": a prompt whose fields are {" and ".join(wanted)}.')
        parts = filter(None, re.split(r"(\{instruction\}|\{input\})", prompt))
        expressions.append(" + ".join(values.get(p) or json.dumps(p, ensure_ascii=False) for p in parts))
    with_input, without = ("{{ " + expression + " }}" for expression in expressions)
    return _around_user(
        adds_bos, "{% if message['input'] %}" + with_input + "{% else %}" + without + "{% endif %}"
    )


def _around_user(adds_bos: bool, user_turn: str) -> str:
    return _start(adds_bos) + (
        "{% for message in messages %}"
        "{% if message['role'] == 'user' %}" + user_turn + "{% elif message['role'] == 'assistant' %}"
        "{{ message['content'] + eos_token }}"
        "{% else %}{{ message['content'] + '\\n\\n' }}{% endif %}"
        "{% endfor %}"
    )


def _start(adds_bos: bool) -> str:
    return "{{ bos_token }}" if adds_bos else ""
