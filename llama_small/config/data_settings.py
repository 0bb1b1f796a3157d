"""The settings of reading, holding out and tokenizing text."""

from dataclasses import dataclass

from llama_small.config import fields as parse
from llama_small.config.fields import Checked, OneOf, setting
from llama_small.errors import UserError

READING_SETTINGS = (
    "splits",
    "text_field",
    "split_on",
    "csv_quotes",
    "encoding",
    "skip_bad_records",
    "max_documents",
)


@dataclass(frozen=True)
class DataSettings(Checked):
    data: tuple[str, ...] = setting(
        (), parse.path, "files, folders, globs or URLs (default: Python's standard library)", many=True
    )
    val_data: tuple[str, ...] = setting(
        (), parse.path, "validation text (default: a split beside the data, or held out)", many=True
    )
    weights: tuple[float, ...] = setting(
        (), parse.non_negative, "share of the tokens for each --data path (default: its size)", many=True
    )
    val_weights: tuple[float, ...] = setting(
        (),
        parse.non_negative,
        "each --data path's share of the validation text and of the tokenizer's sample (default: --weights)",
        many=True,
    )
    held_out: tuple[str, ...] = setting(
        (), parse.path, "more text to keep out of training, such as a test set", many=True
    )
    splits: bool = setting(True, parse.switch, "whether names such as val and test set files aside")
    text_field: str | None = setting(
        None, str, "field or column with the text (default: text, content, or the only one)"
    )
    split_on: str = setting(
        "endoftext", OneOf(("endoftext", "lines", "blank-lines")), "what ends a text file's documents"
    )
    csv_quotes: bool | None = setting(
        None, parse.switch, "whether quotes enclose CSV and TSV cells (default: yes)"
    )
    encoding: str = setting("utf-8", parse.text_encoding, "encoding of the files")
    skip_bad_records: bool = setting(False, parse.switch, "count unreadable records and go on")
    dedup: bool = setting(False, parse.switch, "drop exact duplicates of a document")
    tokenizer: str | None = setting(
        None,
        parse.path,
        "chars, bytes, a SentencePiece model, a tokenizer.json, a model folder or a Hub name "
        "(default: BPE trained on the data)",
    )
    vocab_size: int | None = setting(
        None, parse.vocabulary, "tokens of a trained tokenizer (default: by the preset and the corpus)"
    )
    chunk_size: int = setting(20_000, parse.count, "documents read and tokenized at a time")
    max_documents: int | None = setting(None, parse.count, "use only the first documents")
    val_documents: int = setting(10_000, parse.count, "validate on at most this many documents")
    val_bytes: int | str = setting("512KiB", parse.bytes_or_all, "most text to validate on, or all")
    cache_dir: str | None = setting(None, parse.path, "token cache (default: the user's cache folder)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights and len(self.weights) != len(self.data):
            raise UserError(
                f"--weights has {len(self.weights)} values for {len(self.data)} --data paths. "
                "Give one for each, and quote globs so that the shell leaves them whole."
            )
        if self.weights and not any(self.weights):
            raise UserError("--weights are all 0, which leaves nothing to train on. Raise one of them.")
        if self.val_weights and (len(self.val_weights) != len(self.weights) or not any(self.val_weights)):
            raise UserError("--val-weights needs one value for each of --weights, and not all of them 0.")
        if self.tokenizer and self.vocab_size:
            raise UserError("--tokenizer fixes the vocabulary: drop it or --vocab-size.")
