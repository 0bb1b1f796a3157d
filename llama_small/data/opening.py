"""From a run's settings to its data: a corpus of text, or examples with responses."""

from llama_small.config.settings import Settings
from llama_small.console import say
from llama_small.data.dataset import Dataset
from llama_small.data.examples.example_set import open_examples
from llama_small.data.text.corpus import open_corpus
from llama_small.data.text.survey import Budget
from llama_small.errors import UserError
from llama_small.reading.conversations import holds_examples, refuse_fields_beside_text
from llama_small.reading.documents import Reader
from llama_small.reading.sources import Source, choose_sources, joined
from llama_small.tokenizer.chat import marker_pattern
from llama_small.tokenizer.interface import Tokenizer
from llama_small.tokenizer.json_tokenizer import JsonTokenizer
from llama_small.tokenizer.loading import as_json

HOW_TO_NAME_FIELDS = "If it has some, name them with --prompt-field and --response-field."
# Text that was formatted for a model has special tokens throughout, so a large corpus is only sampled.
CHARS_SEARCHED_FOR_MARKERS = 1 << 25


def open_dataset(settings: Settings, tokenizer: Tokenizer | None, budget: Budget) -> Dataset:
    """`tokenizer` is that of the weights which the run goes on from, if there are any."""
    tuning = settings.tuning
    sources = choose_sources(settings.data)
    if tokenizer and tuning:
        if tuning.add_tokens:
            tokenizer = as_json(tokenizer).with_tokens(tuning.add_tokens)
        training = joined(sources.training)
        if any(holds_examples(file, settings.data, tuning.fields) for file in training.files):
            return open_examples(sources, as_json(tokenizer), tuning, settings.model.seq_len)
        plain = f"{training.name} has no prompts and responses that we recognise."
        if tuning.template or tuning.loss_on_prompt:
            raise UserError(
                f"--template and --loss-on-prompt are for examples, and {plain} {HOW_TO_NAME_FIELDS}"
            )
        for file in training.files:
            refuse_fields_beside_text(file, settings.data, tuning.fields)
        if not tuning.literal_markers:
            _refuse_markers(training, as_json(tokenizer))
        say(f"Fine-tuning on all of the text: {plain} {HOW_TO_NAME_FIELDS}")
    return open_corpus(settings.data, budget, tokenizer, sources, settings.model.preset)


def _refuse_markers(source: Source, tokenizer: JsonTokenizer) -> None:
    """Plain text has no special tokens, so a formatted chat would teach the model to spell them."""
    pattern = marker_pattern([one for one in tokenizer.markers if one != tokenizer.roles.get("unk_token")])
    settings = source.settings
    for section in Reader(source.files, settings, settings.max_documents, CHARS_SEARCHED_FOR_MARKERS):
        if marker := pattern.search(section.text):
            raise UserError(
                f"{source.name} holds {marker[0]}, one of the model's special tokens. To train on it as a "
                'token, give the turns as "messages" or as "prompt" and "completion", and let the template '
                "add it. To spell it out as ordinary text, pass --literal-markers."
            )
