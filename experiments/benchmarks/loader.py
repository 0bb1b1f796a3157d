"""The loader's time and memory, by the size and shape of a corpus, against bare SentencePiece.

To choose among the cases, run this file itself: python experiments/benchmarks/loader.py --help
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from fsspec.compression import compr
from sentencepiece import SentencePieceProcessor
from timing import report, timed
from workloads import Workload

from llama_small.process import usable_cores
from llama_small.reading.documents import Reader

SOURCE_BYTES = 30e6  # of real text, from which the cases are made
SHARD_BYTES = 30e6
SMALL_FILES = 50_000
LINES = 10_000_000
# The bare rate is measured on this much of a case's documents, in batches as large as the loader's.
BARE_BYTES = 16e6
BARE_DOCUMENTS = 600_000
BATCH_BYTES = 4e6
BATCH_DOCUMENTS = 20_000
# What `train` does first, without the statistics that `prepare` adds.
OPEN = """
import json, sys, time
from llama_small.config.data_settings import DataSettings
from llama_small.data.text.corpus import open_corpus
start, cpu_start = time.perf_counter(), time.process_time()
corpus = open_corpus(DataSettings(**json.loads(sys.argv[1])))
print([time.perf_counter() - start, time.process_time() - cpu_start, corpus.training[0].text_bytes])
"""


def shards(folder: Path, documents: Iterator[str], size: float) -> None:
    for number in range(round(size / SHARD_BYTES) or 1):
        with (folder / f"{number}.jsonl.zst").open("wb") as raw, compr["zstd"](raw, mode="wb") as file:
            for text in _take(documents, min(size, SHARD_BYTES)):
                file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")


def one_document(folder: Path, documents: Iterator[str], size: float) -> None:
    _write(folder / "all.txt", _take(documents, size))


def small_files(folder: Path, documents: Iterator[str], size: float) -> None:
    chars = round(size / SMALL_FILES)
    text = ""
    for number in range(SMALL_FILES):
        while len(text) < chars:
            text += next(documents)
        _write(folder / f"{number}.txt", [text[:chars]])
        text = text[chars:]


def lines(folder: Path, documents: Iterator[str], count: float) -> None:
    _write(folder / "all.txt", (text + "\n" for text in islice(documents, int(count))))


def json_lines(folder: Path, documents: Iterator[str], count: float) -> None:
    _write(
        folder / "all.jsonl", (json.dumps({"text": text}) + "\n" for text in islice(documents, int(count)))
    )


BY_SIZE = {"shards": shards, "one-document": one_document, "small-files": small_files}
BY_COUNT = {"lines": lines, "json-lines": json_lines}
CASES = (*BY_SIZE, *BY_COUNT)


def loader(
    workload: Workload, megabytes: list[int], cases: Iterable[str] = CASES, line_count: int = LINES
) -> None:
    source = workload.corpus.sources[0]
    texts = list(_take((section.text for section in Reader(source.files, source.settings)), SOURCE_BYTES))
    model = workload.corpus.tokenizer.model
    print(f"Loader, with a vocabulary of {workload.corpus.tokenizer.vocab_size:,}")
    for case in cases:
        if case in BY_SIZE:
            for size in megabytes:
                _measure(f"{size} MB, {case}", BY_SIZE[case], lambda: _reordered(texts), size * 1e6, model)
        else:
            _measure(f"{line_count:,} {case}", BY_COUNT[case], lambda: _few_words(texts), line_count, model)


def _measure(
    label: str, write: Callable, documents: Callable[[], Iterator[str]], size: float, model: bytes
) -> None:
    """With a validation file, and with text held out of the corpus, which takes a survey of it first."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "data").mkdir()
        write(folder / "data", documents(), size)
        (folder / "t.model").write_bytes(model)
        _write(folder / "v.txt", (f"Line {number} of the validation text. " for number in range(15_000)))
        settings = {"data": str(folder / "data"), "tokenizer": str(folder / "t.model")}
        if write is lines:
            settings["split_on"] = "lines"
        if write in BY_COUNT.values():
            sample = islice(documents(), int(min(size, BARE_DOCUMENTS)))
        else:
            sample = _take(documents(), min(size, BARE_BYTES))
        bare_rate, bare_cpu_rate = _bare_rates(sample, model)
        report(label, f"bare SentencePiece on all cores: {bare_rate / 1e6:.1f} MB/s")
        for name, validation in [("--val-data", [str(folder / "v.txt")]), ("held out", [])]:
            own = {"val_data": validation, "cache_dir": str(folder / name)}
            command = [sys.executable, "-c", OPEN, json.dumps(settings | own)]
            cold = timed(command)
            seconds, cpu_seconds, text_bytes = cold.output
            report(
                f"  {name}",
                f"{seconds:.1f} s, {text_bytes / seconds / bare_rate:.0%} of the bare rate "
                f"({text_bytes / cpu_seconds / bare_cpu_rate:.0%} by CPU time), "
                f"{cold.peak_bytes / 1e9:.2f} GB; reopened in {timed(command).output[0]:.2f} s",
            )


def _bare_rates(documents: Iterator[str], model: bytes) -> tuple[float, float]:
    """Bytes a second, by the clock and by CPU time, for lists or arrays: whichever is faster."""
    processor = SentencePieceProcessor(model_proto=model)
    times = {int: [0.0, 0.0], "numpy": [0.0, 0.0]}
    text_bytes = 0
    while batch := list(islice(_take(documents, BATCH_BYTES), BATCH_DOCUMENTS)):
        text_bytes += len("".join(batch).encode())
        for return_type, spent in times.items():
            start, cpu_start = time.perf_counter(), time.process_time()
            processor.encode(batch, return_type=return_type, num_threads=usable_cores())
            spent[0] += time.perf_counter() - start
            spent[1] += time.process_time() - cpu_start
    seconds, cpu_seconds = map(min, zip(*times.values(), strict=True))
    return text_bytes / seconds, text_bytes / cpu_seconds


def _reordered(texts: list[str]) -> Iterator[str]:
    """The texts again and again. Their words move each time, or the loader would find them all held out."""
    draw = np.random.default_rng(0)
    for text in cycle(texts):
        words = text.split(" ")
        draw.shuffle(words)
        yield " ".join(words)


def _few_words(texts: list[str]) -> Iterator[str]:
    words = [word for text in texts[:: 1 + len(texts) // 200] for word in text.split() if word.isalpha()]
    choices = np.array(words, object)
    draw = np.random.default_rng(0)
    while True:
        yield from map(" ".join, zip(*draw.choice(choices, (4, BATCH_DOCUMENTS)).tolist(), strict=True))


def _write(path: Path, texts: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(texts)


def _take(texts: Iterator[str], size: float) -> Iterator[str]:
    for text in texts:
        yield text
        size -= len(text.encode())
        if size <= 0:
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--megabytes", nargs="+", type=int, default=[60, 600])
    parser.add_argument("--lines", type=int, default=LINES, help="how many one-line documents, of four words")
    parser.add_argument("--data", nargs="+", default=[], help="default: the built-in corpus")
    parser.add_argument(
        "--tokenizer", help="a SentencePiece model (default: one of 32,000 tokens is trained)"
    )
    flags = parser.parse_args()
    loader(Workload("reference", flags.data, [], flags.tokenizer), flags.megabytes, flags.cases, flags.lines)
