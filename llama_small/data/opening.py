"""From a run's settings to its data: a corpus of text, or examples with responses."""

from llama_small.config.settings import Settings
from llama_small.console import say
from llama_small.data.dataset import Dataset
from llama_small.data.examples.example_set import open_examples
from llama_small.data.text.corpus import open_corpus
from llama_small.errors import UserError
from llama_small.reading.conversations import holds_examples
from llama_small.reading.sources import find_sources
from llama_small.tokenizer.interface import Tokenizer
from llama_small.tokenizer.loading import as_json

HOW_TO_NAME_FIELDS = "If it has some, name them with --prompt-field and --response-field."


def open_dataset(settings: Settings, tokenizer: Tokenizer | None, token_budget: int | None) -> Dataset:
    """`tokenizer` is that of the weights which the run goes on from, if there are any."""
    tuning = settings.tuning
    found = find_sources(settings.data)
    if tokenizer and tuning:
        if tuning.add_tokens:
            tokenizer = as_json(tokenizer).with_tokens(tuning.add_tokens)
        if holds_examples(found[0][0].files[0], settings.data, tuning.fields):
            return open_examples(*found, as_json(tokenizer), tuning, settings.model.seq_len)
        plain = f"{found[0][0].name} has no prompts and responses that we recognise."
        if tuning.template or tuning.loss_on_prompt:
            raise UserError(
                f"--template and --loss-on-prompt are for examples, and {plain} {HOW_TO_NAME_FIELDS}"
            )
        say(f"Fine-tuning on all of the text: {plain} {HOW_TO_NAME_FIELDS}")
    return open_corpus(settings.data, token_budget, tokenizer, found)
