"""Chat templates in Jinja, as transformers has them: our own, and those made from a user's prompt file."""

import json
import re
from pathlib import Path

from llama_small import storage
from llama_small.errors import UserError


def turn_template(adds_bos: bool) -> str:
    """Headed turns. A response starts on a new line, where a piece is least likely to span the border."""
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
    """The file's prompts have {instruction} and {input} in them. Other braces are text."""
    if not path.is_file():
        raise UserError(f"--template: no file at {path}.")
    prompts, expressions = storage.read_json(path), []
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
    return "{{ bos_token }}" * adds_bos
