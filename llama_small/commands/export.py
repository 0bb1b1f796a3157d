"""Write a model as a GGUF file, with its tokenizer and chat template, for llama.cpp."""

import json
from collections.abc import Sequence
from pathlib import Path

from llama_small.commands.flags import Parser
from llama_small.config.generation_settings import GGUF_TYPES
from llama_small.console import printable, short
from llama_small.process import importing


def main(arguments: Sequence[str]) -> None:
    parser = Parser("export", __doc__, "MODEL")
    parser.add_model()
    parser.add_argument("--gguf", required=True, metavar="PATH", help="the new file")
    parser.add_argument("--type", choices=GGUF_TYPES, default="f16", help="of the matrices (default: f16)")
    parser.add_json()
    flags = parser.given(arguments)
    with importing():
        from llama_small.api import load

    path = Path(flags["gguf"]).expanduser()
    load(flags["model"]).export_gguf(path, flags["type"])
    size = path.stat().st_size
    if flags["json"]:
        print(json.dumps({"path": str(path), "type": flags["type"], "bytes": size}))
    else:
        print(printable(f"Wrote {path}: {short(size, 'B')}, {flags['type']}"))
