"""What a run asks of its data, be it a corpus of text or examples with responses."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from llama_small.config.plan import Plan, Size
from llama_small.data.batches import Batch, Batches
from llama_small.data.vocabulary import Vocabulary
from llama_small.tokenizer.interface import Tokenizer


class ValidationSet(NamedTuple):
    """The validation text of one source, or of one --val-data path."""

    name: str  # short, and never a path
    tokens: int
    text_bytes: int  # of the text that is scored
    batches: Callable[[int, int], Iterator[Batch]]  # given the sequence length and the tokens of a batch


class Dataset(Protocol):
    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def size(self) -> Size: ...

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def sample_prompt(self) -> list[int]: ...

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the data, the tokenizer and the validation text. Paths and formats play no part."""

    @property
    def validation_sets(self) -> list[ValidationSet]:
        """The validation loss is over all of them together."""

    def check_sequence_length(self, seq_len: int) -> None: ...

    def batches(self, plan: Plan) -> Batches: ...

    def describe(self, plan: Plan) -> list[str]:
        """Lines for the plan and the model card. People share the card, so they name no folder."""


def validation_tokens(data: Dataset) -> int:
    return sum(validation.tokens for validation in data.validation_sets)
