"""Taking validation and test text out of training text, wherever it recurs."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cached_property
from itertools import chain, compress, pairwise

import numpy as np

from llama_small.data.hashes import HashSet
from llama_small.data.text.passages import Bundle, bundles, passages
from llama_small.data.text.recurrence import PHRASE_LETTERS, Letters, Runs
from llama_small.reading.documents import Tally
from llama_small.reading.formats.records import Section, Text, in_bulk

# Of the neighbouring sections, for runs that reach into them.
MARGIN_CHARS = 1 << 11

Cuts = dict[int, list[tuple[int, int]]]  # for the index of a text, where each cut starts and stops


class HeldOutText:
    """What must not be trained on. It is read only if training text has to be sifted."""

    def __init__(self, key: str, given: Callable[[], Iterable[str]], passages: list[str], size: int) -> None:
        """`given` reads the validation and test files. The `passages` were cut from the corpus at `size`."""
        self.key = key  # changes whenever the text could
        self.passage_chars = size
        self._given = given
        self._passages = passages

    def texts(self) -> Iterator[str]:
        return chain(self._given(), self._passages)

    @cached_property
    def wholes(self) -> HashSet:
        """The texts, and their longer lines, which another file may hold as documents."""
        lines = (line for text in self.texts() for line in text.split("\n") if len(line) >= PHRASE_LETTERS)
        return HashSet(_hashes(chain(self.texts(), lines)))

    @cached_property
    def passages(self) -> set[str]:
        return set(map(str.strip, self._passages))

    @cached_property
    def runs(self) -> Runs:
        return Runs(self.texts())


class Sieve:
    """For one source, whose survey tells boilerplate from a leak."""

    def __init__(self, held_out: HeldOutText, survey: Callable[[], list[str]]) -> None:
        self._held_out = held_out
        self._survey = survey

    def sift(self, stream: Iterable[Text], tally: Tally) -> Iterator[Text]:
        """After each cut, a new document starts."""
        before = ""
        is_unbroken = False
        for bundle, following in pairwise(chain(bundles(stream), [Bundle([], [])])):
            texts = bundle.texts
            after = following.texts[0][:MARGIN_CHARS] if 0 in following.continuing else ""
            continuing = set(bundle.continuing)
            cuts = self._cuts(before if 0 in continuing else "", bundle, after)
            before = texts[-1][-MARGIN_CHARS:]

            is_kept = np.full(len(texts), True)
            is_kept[self._held_out.wholes.find(_hashes(texts))[0]] = False
            in_long_documents = continuing | {index - 1 for index in continuing if index}
            if after:
                in_long_documents.add(len(texts) - 1)
            start = 0
            for index in [*sorted(in_long_documents | cuts.keys()), len(texts)]:
                yield from _kept_documents(texts[start:index], is_kept[start:index], tally)
                start = index + 1
                if index < len(texts):
                    section = Section(texts[index], continues=is_unbroken and index in continuing)
                    its_cuts = cuts.get(index, []) if is_kept[index] else [(0, len(section.text))]
                    is_unbroken = yield from _remains(section, its_cuts, tally)

    def _cuts(self, before: str, bundle: Bundle, after: str) -> Cuts:
        cuts: Cuts = defaultdict(list)
        longest = max(map(len, bundle.texts))
        if (longest >= PHRASE_LETTERS or bundle.continuing or after) and len(self._held_out.runs):
            for index, start, stop in self._recurring(before, bundle, after):
                cuts[index].append((start, stop))
        if self._held_out.passages and longest > self._held_out.passage_chars:
            for index, text in enumerate(bundle.texts):
                start = 0
                for passage in passages(text, self._held_out.passage_chars):
                    if passage.strip() in self._held_out.passages:
                        cuts[index].append((start, start + len(passage)))
                    start += len(passage)
        return cuts

    def _recurring(self, before: str, bundle: Bundle, after: str) -> Iterator[tuple[int, int, int]]:
        """The index of a text, and where a stretch of held-out runs starts and stops in it."""
        letters = Letters([before, *bundle.texts, after])
        joins = [*(index + 1 for index in bundle.continuing), len(bundle.texts) + 1]
        matches = self._held_out.runs.find(letters, np.delete(letters.bounds, joins))
        if not len(matches.runs):
            return
        leaks = np.flatnonzero(self._is_telling[matches.runs])
        starts = np.sort(letters.places[matches.starts[leaks]])
        stops = np.sort(letters.places[matches.stops[leaks] - 1] + 1)
        gaps = np.flatnonzero(starts[1:] > stops[:-1])
        bounds = letters.char_bounds[1:-1]
        for start, stop in zip([*starts[:1], *starts[gaps + 1]], [*stops[gaps], *stops[-1:]], strict=True):
            first = max(0, int(np.searchsorted(bounds, start, side="right")) - 1)
            for index in range(first, min(int(np.searchsorted(bounds, stop)), len(bundle.texts))):
                low, high = bounds[index : index + 2]
                yield index, int(max(start, low) - low), int(min(stop, high) - low)

    @cached_property
    def _is_telling(self) -> np.ndarray:
        """Only a source in which something recurs needs its survey for this."""
        return self._held_out.runs.census(self._survey()).is_telling


def _kept_documents(texts: list[str], is_kept: np.ndarray, tally: Tally) -> Iterator[Text]:
    if not is_kept.all():
        removed = [texts[index] for index in np.flatnonzero(~is_kept).tolist()]
        tally.in_validation += len(removed)
        tally.in_validation_chars += sum(map(len, removed))
        texts = list(compress(texts, is_kept.tolist()))
    if texts:
        yield in_bulk(texts)


def _remains(section: Section, cuts: list[tuple[int, int]], tally: Tally) -> Generator[Section, None, bool]:
    """What lies between the cuts, which may overlap. Returns whether that reaches the section's end."""
    text = section.text
    if not cuts:
        yield section
        return True
    position = 0
    tally.in_validation_chars += len(text)
    for start, stop in [*sorted(cuts), (len(text), len(text))]:
        is_kept = bool((between := text[position:start]).strip())
        if is_kept:
            tally.in_validation_chars -= len(between)
            yield Section(between, continues=section.continues and not position)
        if start < stop and (is_kept or not position):
            tally.in_validation += 1
        position = max(position, stop)
    return is_kept


def _hashes(texts: Iterable[str]) -> np.ndarray:
    """Python's own, which are quick, and differ between processes: they must never be stored."""
    return np.fromiter(map(hash, map(str.strip, texts)), np.int64).view(np.uint64)
