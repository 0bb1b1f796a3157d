"""From the flags of a fine-tune to its examples: which are trained on, held out and left out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llama_small.config.plan import Plan, Size
from llama_small.config.tuning_settings import TuningSettings
from llama_small.console import say, short
from llama_small.data.batches import Batches, SequenceOrder
from llama_small.data.dataset import ValidationSet
from llama_small.data.examples.holding_out import Validation, choose_validation, unseen_in_test, without
from llama_small.data.examples.overlap import describe_overlap
from llama_small.data.examples.sample_example import shown_example
from llama_small.data.examples.selected import (
    Selected,
    all_examples,
    as_batch,
    fingerprint_of,
    fitting,
    with_template,
)
from llama_small.data.vocabulary import Vocabulary
from llama_small.errors import UserError
from llama_small.reading.sources import Sources
from llama_small.storage import fingerprint
from llama_small.tokenizer.json_tokenizer import JsonTokenizer

TOKENS_FOR_FREQUENCIES = 1 << 24


@dataclass(frozen=True)
class Examples:
    """A `Dataset`. Validation scores the responses alone, whatever training scores."""

    tokenizer: JsonTokenizer
    training: list[Selected]  # one for each source that has a share
    shares: list[float]
    validations: list[Validation]
    test_marks: list[np.ndarray]
    repeats: int  # training examples that were left out, since they repeat a validation or test example
    scores_prompt: bool

    @cached_property
    def validation(self) -> Selected:
        """The first set, whose first prompt is sampled from."""
        return self.validations[0].examples

    @cached_property
    def size(self) -> Size:
        everything = [*self.training, *(one.examples for one in self.validations)]
        return Size(
            sum(examples.token_count for examples in self.training),
            sum(len(examples.sequences) for examples in self.training),
            max(int(examples.facts["length"].max()) for examples in everything),
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        counts = np.ones(self.tokenizer.vocab_size)
        for examples in self.training:
            tokens = examples.store.tokens[:TOKENS_FOR_FREQUENCIES]
            counts += np.bincount(tokens[tokens >= 0], minlength=len(counts))
        return Vocabulary(self.tokenizer, counts / counts.sum())

    @property
    def sample_prompt(self) -> list[int]:
        tokens = self.validation.tokens(0)
        return list((~tokens[: np.argmax(tokens >= 0)]).tolist())

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        training = [
            (fingerprint_of([examples]), share)
            for examples, share in zip(self.training, self.shares, strict=True)
        ]
        return {
            "data": fingerprint(training, self.tokenizer.chat_template, self.scores_prompt),
            "tokenizer": self.tokenizer.fingerprint[:24],
            "validation": fingerprint_of([one.examples for one in self.validations]),
        }

    @property
    def validation_sets(self) -> list[ValidationSet]:
        return [
            ValidationSet(label, examples.token_count, examples.response_bytes, examples.batches)
            for label, examples, *_ in self.validations
        ]

    def check_sequence_length(self, seq_len: int) -> None:
        """Examples that don't fit are already gone."""

    def batches(self, plan: Plan) -> Batches:
        sizes = [len(examples.sequences) for examples in self.training]
        order = SequenceOrder(sizes, self.shares, plan.batch_size, plan.seed)
        return lambda step: as_batch(
            [self.training[source].tokens(number) for source, number in zip(*order.at(step), strict=True)],
            self.scores_prompt,
        )

    def describe(self, plan: Plan) -> list[str]:
        count = sum(len(examples.facts) for examples in self.training)
        sequences = "" if self.size.examples == count else f" in {self.size.examples:,} sequences"
        validated = ", ".join(map(self._describe_validation, self.validations))
        lines = [
            f"{count:,} examples{sequences}, {short(self.size.tokens)} tokens, the longest "
            f"{self.size.longest_example:,}; validation on {validated}"
        ]
        if self.repeats:
            lines.append(f"left out for repeating a validation or test example: {self.repeats:,}")
        return lines + self._overlaps

    def _describe_validation(self, validation: Validation) -> str:
        source = f" of {validation.label}" if len(self.validations) > 1 else ""
        return f"{len(validation.examples.facts):,}{source}{'' if validation.offered else ', held out'}"

    @cached_property
    def _overlaps(self) -> list[str]:
        trained = np.concatenate([examples.marks for examples in self.training])
        kept_out = {"validation": [one.examples.marks for one in self.validations], "test": self.test_marks}
        return [
            f"{purpose} overlap: {describe_overlap(trained, np.concatenate(marks))}"
            for purpose, marks in kept_out.items()
            if any(map(len, marks))
        ]


def open_examples(
    sources: Sources, tokenizer: JsonTokenizer, tuning: TuningSettings, seq_len: int | None
) -> Examples:
    settings = sources.training[0].settings
    fields = tuning.fields
    tokenizer = with_template(tokenizer, sources.training[0], fields, tuning.template)
    given = [all_examples(source, tokenizer, fields, settings.max_documents) for source in sources.training]
    tests = [unseen_in_test(source, fields) for source in sources.test]
    chosen = choose_validation(sources, given, tests, lambda one: all_examples(one, tokenizer, fields, None))
    unseen = [*(one.unseen for one in chosen), *tests]
    held_out = [one.examples.facts["digest"] for one in chosen if not one.offered]

    training = []
    repeats = 0
    for source, examples in zip(sources.training, given, strict=True):
        if not source.share:
            continue
        kept = without(examples, unseen)
        own = sum(int(np.isin(digests, examples.facts["digest"]).sum()) for digests in held_out)
        repeats += len(examples.facts) - len(kept.facts) - own
        if settings.dedup:
            kept = kept.where(np.sort(np.unique(kept.facts["digest"], return_index=True)[1]))
        if not len(kept.facts):
            raise UserError(
                f"{source.name} has too few examples: none is left besides those that are, or that repeat, "
                "validation or test examples."
            )
        training.append(fitting(kept, seq_len, tuning.max_dropped, "training"))
    validations = [
        one._replace(examples=fitting(one.examples, seq_len, 1.0, "validation"))
        for one in chosen
        if len(one.examples.facts)
    ]
    say(shown_example(training[0].tokens(0), tokenizer, tuning.loss_on_prompt))
    shares = [source.share for source in sources.training if source.share]
    test_marks = [test.marks for test in tests]
    return Examples(tokenizer, training, shares, validations, test_marks, repeats, tuning.loss_on_prompt)
