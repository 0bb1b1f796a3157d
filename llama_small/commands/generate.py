"""Continue a prompt with a trained model."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from llama_small.commands.flags import Parser
from llama_small.commands.running import importing
from llama_small.config.generation import GenerationSettings
from llama_small.console import printable, say
from llama_small.errors import UserError


def main(arguments: Sequence[str]) -> None:
    parser = Parser("generate MODEL", __doc__)
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder (its best/), a model folder or a checkpoint"
    )
    parser.add_argument("--prompt", default="", help="the text to continue (default: start a document)")
    parser.add_json()
    parser.add_settings("sampling", GenerationSettings)
    flags = parser.given(arguments)
    path, prompt, as_json = Path(flags.pop("model")), flags.pop("prompt"), flags.pop("json")
    settings = GenerationSettings(**flags)
    if prompt != prompt.encode(errors="replace").decode():
        raise UserError("--prompt holds bytes that are not text in this terminal's encoding.")
    with importing():
        from llama_small.generation.decoding import generate_text
        from llama_small.model.folder import load_model

    model, tokenizer = load_model(path)
    if (length := 1 + len(tokenizer.encode(prompt))) > model.architecture.seq_len:
        say(f"The prompt has {length:,} tokens; the model sees only the last {model.architecture.seq_len:,}.")
    parts = generate_text(model, tokenizer, prompt, settings)
    if as_json:
        print(json.dumps({"prompt": prompt, "text": "".join(parts)}))
        return
    print(prompt, end="")
    for part in parts:
        print(printable(part) if sys.stdout.isatty() else part, end="", flush=True)
    print()
