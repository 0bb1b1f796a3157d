"""Train a lossless SentencePiece model to keep: the one that `train` would make from the same flags."""

import json
from collections.abc import Sequence
from pathlib import Path

from llama_small import storage
from llama_small.commands.flags import Parser
from llama_small.config.data_settings import DataSettings
from llama_small.errors import UserError


def main(arguments: Sequence[str]) -> None:
    parser = Parser("tokenizer", __doc__)
    parser.add_argument("--out", default="tokenizer.model", metavar="PATH", help="the model's file or folder")
    parser.add_json()
    parser.add_settings("data", DataSettings, without=["tokenizer", "chunk_size", "dedup"])
    flags = parser.given(arguments)
    out = Path(flags.pop("out")).expanduser()
    as_json = flags.pop("json")
    settings = DataSettings(**flags)
    out = out / "tokenizer.model" if out.is_dir() or not out.suffix else out

    from llama_small.data.text.preparation import Preparation
    from llama_small.reading.sources import choose_sources

    preparation = Preparation(settings, choose_sources(settings))
    tokenizer = preparation.trained_tokenizer()
    if out.exists() and out.read_bytes() != tokenizer.model:
        raise UserError(f"{out} exists and holds something else. Move it, or pass another --out.")
    with storage.atomically(out) as aside:
        aside.write_bytes(tokenizer.model)

    text = preparation.validation_text
    density = text.text_bytes / sum(len(tokenizer.encode(section.text)) for section in text.sections())
    if as_json:
        print(json.dumps({"path": str(out), "vocab_size": tokenizer.vocab_size, "bytes_per_token": density}))
    else:
        print(
            f"Wrote {out}: {tokenizer.vocab_size:,} tokens, {density:.2f} bytes per token of validation text."
        )
