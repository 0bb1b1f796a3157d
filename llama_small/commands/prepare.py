"""Build the token cache that `train` will use with the same data flags, and describe the corpus."""

import json
from collections.abc import Sequence
from typing import Any

from llama_small.commands.flags import Parser
from llama_small.config.data_settings import DataSettings
from llama_small.config.settings import LengthSettings
from llama_small.console import short


def main(arguments: Sequence[str]) -> None:
    parser = Parser("prepare", __doc__)
    parser.add_json()
    parser.add_settings("data", DataSettings)
    parser.add_settings(
        "length, which bounds the reading of a huge corpus", LengthSettings, only=["max_tokens"]
    )
    flags = parser.given(arguments)
    as_json = flags.pop("json")
    length = LengthSettings(max_tokens=flags.pop("max_tokens", None))
    settings = DataSettings(**flags)

    from llama_small.data.text.corpus import open_corpus
    from llama_small.data.text.statistics import describe
    from llama_small.data.text.survey import Budget
    from llama_small.data.token_cache import Cache

    cache = Cache(settings.cache_dir)
    facts = describe(open_corpus(settings, Budget(length.max_tokens, length.max_tokens)))
    facts |= {"cache_dir": str(cache.folder), "cache_bytes": cache.size()}
    print(json.dumps(facts) if as_json else _table(facts))


def _table(facts: dict[str, Any]) -> str:
    lengths = ", ".join(f"{name} {tokens:,}" for name, tokens in facts["document_tokens"].items())
    return f"""\
documents    {facts["documents"]:,}, of which {facts["duplicates"]:,} exact duplicates\
{" (--dedup drops them)" if facts["duplicates"] else ""}
tokens       {facts["tokens"]:,} from {short(facts["text_bytes"], "B")} of text: \
{facts["bytes_per_token"]:.2f} bytes per token with a vocabulary of {facts["vocab_size"]:,}
lengths      {lengths} tokens
validation   {facts["validation_tokens"]:,} tokens; \
{facts["validation_overlap"]:.1%} of its 16-token runs also occur in training
left out     {short(facts["left_out"]["in_validation_chars"])} characters, which are validation or test text
cache        {short(facts["cache_bytes"], "B")} in {facts["cache_dir"]} \
(`llama-small cache --clear` empties it)"""
