"""Write Game of 24 puzzles with worked answers: train.jsonl, validation.jsonl and test.jsonl."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llama_small import storage
from llama_small.commands.flags import Parser
from llama_small.config import fields as parse
from llama_small.config.fields import Checked, setting
from llama_small.errors import UserError
from llama_small.evaluation.tasks.game24 import make_sets


@dataclass(frozen=True)
class PuzzleSettings(Checked):
    out: str = setting("game24", parse.path, "the folder")
    answers_per_puzzle: int = setting(
        8, parse.count, "training records of a puzzle, in random orders and ways"
    )
    seed: int = setting(0, parse.whole, "seed of the split and of the answers")


def main(arguments: Sequence[str]) -> None:
    parser = Parser("game24", __doc__)
    parser.add_settings("puzzles", PuzzleSettings)
    parser.add_json()
    flags = parser.given(arguments)
    settings = PuzzleSettings.among(flags)
    out = Path(settings.out).expanduser()
    sets = make_sets(settings.answers_per_puzzle, settings.seed)
    texts = {
        out / f"{split}.jsonl": "".join(json.dumps(r) + "\n" for r in sets[split]).encode() for split in sets
    }
    for path, text in texts.items():
        if path.exists() and path.read_bytes() != text:
            raise UserError(f"{path} exists and holds something else. Move it, or pass another --out.")
    for path, text in texts.items():
        if not path.exists():
            with storage.atomically(path) as aside:
                aside.write_bytes(text)
    counts = {split: len(records) for split, records in sets.items()}
    listed = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    print(json.dumps(counts) if flags["json"] else f"{out} holds {listed} records.")
