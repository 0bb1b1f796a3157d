"""What a run asks of its data, be it a corpus of text or examples with responses."""

from collections.abc import Iterator
from typing import Protocol

from llama_small.config.plan import Plan, Size
from llama_small.data.batches import Batch, Batches
from llama_small.data.vocabulary import PieceFacts
from llama_small.tokenizer.interface import Tokenizer


class Dataset(Protocol):
    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def size(self) -> Size: ...

    @property
    def pieces(self) -> PieceFacts: ...

    @property
    def sample_prompt(self) -> list[int]: ...

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the data, the tokenizer and the validation text. Paths and formats play no part."""

    @property
    def validation_tokens(self) -> int: ...

    @property
    def validation_bytes(self) -> int:
        """Of the text that is scored."""

    def check_row_length(self, seq_len: int) -> None: ...

    def batches(self, plan: Plan) -> Batches: ...

    def validation_batches(self, seq_len: int, tokens_at_once: int) -> Iterator[Batch]: ...

    def describe(self, plan: Plan) -> list[str]: ...
