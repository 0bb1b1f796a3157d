"""Tokenizers as other people make them, and texts that are hard on any."""

import io
import json
from pathlib import Path

from hypothesis import strategies as st
from sentencepiece import SentencePieceTrainer

from llama_small.tokenizer.interface import SPACE
from llama_small.tokenizer.sentence_piece import SentencePiece
from tests.support import make_documents

CODE = Path(io.__file__).read_text() + "def f(x):\n        return x\n" * 50 + "漢字仮名" * 200
FRAGMENTS = [
    *[" ", "  ", "    ", "\n", "\t", "\r\n", "\0", "\u2585", "\ufffd", "\u0301"],
    *["<s>", "</s>", "<unk>", "<0x41>", "<mask>", "🙂", "The", "é"],
]
texts = st.lists(
    st.sampled_from(FRAGMENTS) | st.text(st.characters(codec="utf-8", exclude_characters=SPACE))
).map("".join)


def foreign_tokenizer(**options):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter([*make_documents(50), *CODE.splitlines()]),
        model_writer=model,
        vocab_size=500,
        character_coverage=1,
        minloglevel=2,
        **options,
    )
    return SentencePiece(model.getvalue())


def write_files(folder, files):
    """Each is bytes, text, or a value for JSON."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        content = content if isinstance(content, bytes | str) else json.dumps(content)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder
