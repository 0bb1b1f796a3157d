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

        def with_lines(text: str) -> list[str]:
            return [text, *(line for line in text.split("\n") if len(line) >= PHRASE_LETTERS)]

        return HashSet(_hashes(chain.from_iterable(map(with_lines, self.texts()))))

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
        for (texts, continuing, _), following in pairwise(chain(bundles(stream), [Bundle([], [], 0)])):
            after = following.texts[0][:MARGIN_CHARS] if 0 in following.continuing else ""
            continues = np.full(len(texts) + 1, False)  # for each text, and for what comes after them
            continues[continuing] = True
            continues[-1] = bool(after)
            is_section = continues[:-1] | continues[1:]
            cuts = self._cuts(before if continues[0] else "", texts, after, continues)
            before = texts[-1][-MARGIN_CHARS:]
            is_kept = np.full(len(texts), True)
            is_kept[self._held_out.wholes.find(_hashes(texts))[0]] = False

            start = 0
            for index in sorted({*np.flatnonzero(is_section).tolist(), *cuts}):
                yield from _kept_documents(texts[start:index], is_kept[start:index], tally)
                section = Section(texts[index], continues=is_unbroken and bool(continues[index]))
                its_cuts = cuts[index] if is_kept[index] else [(0, len(section.text))]
                is_unbroken = yield from _remains(section, its_cuts, tally)
                start = index + 1
            yield from _kept_documents(texts[start:], is_kept[start:], tally)

    def _cuts(self, before: str, texts: list[str], after: str, continues: np.ndarray) -> Cuts:
        cuts: Cuts = defaultdict(list)
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        searched = np.flatnonzero((lengths >= PHRASE_LETTERS) | continues[:-1] | continues[1:]).tolist()
        if searched and len(self._held_out.runs):
            letters = Letters([before, *(texts[index] for index in searched), after])
            starts_document = np.concatenate([[True], ~continues[searched], [False, True]])
            for place, start, stop in self._recurring(letters, letters.bounds[starts_document]):
                if 0 < place <= len(searched):
                    cuts[searched[place - 1]].append((start, stop))
        # The passages themselves, some of which are too short to hold a run.
        if self._held_out.passages:
            for index in np.flatnonzero(lengths > self._held_out.passage_chars).tolist():
                start = 0
                for passage in passages(texts[index], self._held_out.passage_chars):
                    if passage.strip() in self._held_out.passages:
                        cuts[index].append((start, start + len(passage)))
                    start += len(passage)
        return cuts

    def _recurring(self, letters: Letters, document_bounds: np.ndarray) -> Iterator[tuple[int, int, int]]:
        """The place of a text, and where a stretch of held-out runs starts and stops in it."""
        matches = self._held_out.runs.find(letters, document_bounds)
        if not len(matches.runs):
            return
        leaks = self._is_telling[matches.runs]
        starts = np.sort(letters.places[matches.starts[leaks]])
        stops = np.sort(letters.places[matches.stops[leaks] - 1] + 1)
        gaps = np.flatnonzero(starts[1:] > stops[:-1])
        bounds = letters.char_bounds
        for start, stop in zip([*starts[:1], *starts[gaps + 1]], [*stops[gaps], *stops[-1:]], strict=True):
            for place in range(bounds.searchsorted(start, side="right") - 1, bounds.searchsorted(stop)):
                low, high = bounds[place : place + 2]
                yield place, int(max(start, low) - low), int(min(stop, high) - low)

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
