"""Show the token cache's place and size, or clear it. What it holds is made again when needed."""

import json
from collections.abc import Sequence

from llama_small.commands.flags import Parser
from llama_small.console import short
from llama_small.data.token_cache import Cache


def main(arguments: Sequence[str]) -> None:
    parser = Parser("cache", __doc__)
    parser.add_argument("--cache-dir", default=None, metavar="PATH", help="default: the user's cache folder")
    parser.add_switch("--clear", "delete what is cached")
    parser.add_json()
    flags = parser.given(arguments)
    cache = Cache(flags["cache_dir"])
    if flags["clear"]:
        cache.clear()
    size = cache.size()
    facts = {"cache_dir": str(cache.folder), "cache_bytes": size}
    print(json.dumps(facts) if flags["json"] else f"{short(size, 'B')} in {cache.folder}")
