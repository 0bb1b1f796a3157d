"""The loader's time and memory, by the size and shape of a corpus, against bare SentencePiece."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from fsspec.compression import compr
from timing import report, timed
from workloads import Workload

SHARD_BYTES, SMALL_FILES = 30e6, 50_000
# What `train` does first, without the statistics that `prepare` adds.
OPEN = """
import json, sys, time
from llama_small.data.text.survey import survey
from llama_small.config.settings import DataSettings
from llama_small.data.corpus import open_corpus
start = time.perf_counter()
open_corpus(DataSettings(**json.loads(sys.argv[1])))
print(time.perf_counter() - start)
"""


def loader(workload: Workload, megabytes: list[int]) -> None:
    texts = [section.text for section in survey(workload.corpus.sources[0])]
    tokenizer, start = workload.corpus.tokenizer, time.perf_counter()
    for first in range(0, len(texts), 2000):
        tokenizer.encode_batch(texts[first : first + 2000])
    bare_rate = sum(len(text.encode()) for text in texts) / 1e6 / (time.perf_counter() - start)
    print(f"Loader, {tokenizer.vocab_size:,} pieces; bare SentencePiece on all cores: {bare_rate:.1f} MB/s")

    for size in megabytes:
        for write in (shards, one_document, small_files):
            with tempfile.TemporaryDirectory() as temporary:
                folder = Path(temporary)
                (folder / "data").mkdir()
                write(folder / "data", texts, size * 1e6)
                (folder / "t.model").write_bytes(tokenizer.model)
                (folder / "v.txt").write_text("Validation text is not what is measured here.")
                paths = {"data": "data", "val_data": "v.txt", "tokenizer": "t.model", "cache_dir": "cache"}
                command = [
                    sys.executable,
                    "-c",
                    OPEN,
                    json.dumps({k: str(folder / v) for k, v in paths.items()}),
                ]
                cold, warm = timed(command), timed(command)
            report(
                f"{size} MB, {write.__name__.replace('_', ' ')}",
                f"{cold.output:.1f} s, {size / cold.output / bare_rate:.0%} of the bare rate, "
                f"{cold.peak_bytes / 1e9:.2f} GB; reopened in {warm.output:.2f} s",
            )


def shards(folder: Path, texts: list[str], size: float) -> None:
    endless = cycle(texts)
    for number in range(round(size / SHARD_BYTES) or 1):
        with (folder / f"{number}.jsonl.zst").open("wb") as raw, compr["zstd"](raw, mode="wb") as file:
            for text in _take(endless, min(size, SHARD_BYTES)):
                file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")


def one_document(folder: Path, texts: list[str], size: float) -> None:
    with (folder / "all.txt").open("w", encoding="utf-8") as file:
        file.writelines(_take(cycle(texts), size))


def small_files(folder: Path, texts: list[str], size: float) -> None:
    joined = "".join(texts)
    chars = round(size / SMALL_FILES * len(joined) / len(joined.encode()))
    for number in range(SMALL_FILES):
        start = number * chars % (len(joined) - chars)
        (folder / f"{number}.txt").write_text(joined[start : start + chars], encoding="utf-8")


def _take(texts: Iterator[str], size: float) -> Iterator[str]:
    while size > 0:
        yield (text := next(texts))
        size -= len(text.encode())
