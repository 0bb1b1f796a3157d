from itertools import pairwise

from llama_small.config.data_settings import DataSettings
from llama_small.data.text.corpus import open_corpus
from llama_small.data.text.survey import Budget


def opened(data, budget=None, given=None, **values):
    """With tokens of one byte, unless the test asks for a tokenizer."""
    defaults = {} if "vocab_size" in values else {"tokenizer": "bytes"}
    return open_corpus(DataSettings(data=data, **defaults | values), Budget(budget, budget), given)


def training_texts(corpus):
    return [
        corpus.tokenizer.decode(store.tokens[start:stop].tolist())
        for store in corpus.training
        for start, stop in pairwise(store.bounds)
    ]


def validation_texts(corpus):
    return [section.text for section in corpus.validation_text.sections()]
