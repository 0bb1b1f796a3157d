"""A bounded look at a source, for choices that come before tokenizing it."""

from llama_small.errors import UserError
from llama_small.reading.documents import Reader
from llama_small.reading.formats.records import Section
from llama_small.reading.sources import Source

# How much text is looked at to hold out validation text and to train a tokenizer.
SURVEY_CHARS = 1 << 25


def survey(source: Source) -> list[Section]:
    """A bounded look at the training text: all of it, or the start of every file."""
    budget, limit = SURVEY_CHARS * source.share, source.settings.max_documents
    sections, chars = [], 0
    for section in Reader(source.files, source.settings, limit, char_budget=None if limit else budget):
        sections.append(section)
        chars += len(section.text)
        if limit and chars > budget:
            break
    if not sections:
        raise UserError(f"{source.name} has no text: every document is empty or unreadable.")
    return sections
