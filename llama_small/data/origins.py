"""Where each validation set comes from, and how much of the whole it gives."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from llama_small.reading.sources import Source, Sources

HELD_OUT_SHARE = 0.05
# Files that have no split get a validation set of their own only if they are this much of their source.
SMALLEST_PART = 0.01


class Origin(NamedTuple):
    source: Source
    share: float | None  # of the validation text; None for a --val-data path
    is_held_out: bool  # from training files


def validation_origins(sources: Sources) -> list[Origin]:
    """Each --val-data path, or else each training source's split or its own files."""
    splits = {source.split_of: source for source in sources.validation}
    if None in splits:
        return [Origin(source, None, is_held_out=False) for source in sources.validation]
    return [
        origin
        for source, share in zip(sources.training, validation_shares(sources.training), strict=True)
        for origin in _origins_in(source, share, splits.get(source.label))
    ]


def validation_shares(training: Sequence[Source]) -> list[float]:
    """Each source's share of the validation text, and of the tokenizer's sample."""
    if weights := training[0].settings.val_weights:
        return [weight / sum(weights) for weight in weights]
    return [source.share for source in training]


def _origins_in(source: Source, share: float, split: Source | None) -> Iterator[Origin]:
    """A split stands for the files in its own folder. From files elsewhere, text is held out."""
    if not split:
        yield Origin(source, share, is_held_out=True)
        return
    others = replace(
        source, files=[file for file in source.files if not file.name.startswith(split.split_in)]
    )
    part = others.size / (source.size or 1)
    # --max-documents may end before the other files.
    if SMALLEST_PART <= part < 1 and not source.settings.max_documents:
        yield Origin(replace(split, label=f"{source.label} (split)"), share * (1 - part), is_held_out=False)
        yield Origin(replace(others, label=f"{source.label} (held out)"), share * part, is_held_out=True)
    else:
        yield Origin(split, share, is_held_out=False)
