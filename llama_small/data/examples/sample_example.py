"""One example as the model will see it, for the user to check before training."""

import textwrap
from itertools import groupby

import numpy as np

from llama_small.tokenizer.json_tokenizer import JsonTokenizer

OPENS, CLOSES = "\u27e6", "\u27e7"
LONGEST_SHOWN_PART = 600
MOST_SHOWN_PARTS = 8


def shown_example(tokens: np.ndarray, tokenizer: JsonTokenizer, scores_prompt: bool) -> str:
    """It is decoded from the stored tokens, so it shows what the tokenizer did too."""
    ids = np.maximum(tokens, ~tokens).tolist()
    is_scored = np.arange(len(ids)) > 0 if scores_prompt else tokens >= 0
    parts = []
    start = 0
    for scored, run in groupby(is_scored):
        end = start + len(list(run))
        text = _shortened(_text(ids, start, end, tokenizer))
        parts.append(OPENS + text + CLOSES if scored else text)
        start = end
    if len(parts) > MOST_SHOWN_PARTS:
        parts[MOST_SHOWN_PARTS - 2 : -2] = ["\n[further turns]\n"]
    example = textwrap.indent("".join(parts), "    ")
    return f"An example as the model sees it, with the scored part in {OPENS}{CLOSES}:\n{example}"


def _text(ids: list[int], start: int, end: int, tokenizer: JsonTokenizer) -> str:
    markers = set(tokenizer.markers)
    text = ""
    for is_marker, run in groupby(range(start, end), lambda place: tokenizer.spelling(ids[place]) in markers):
        places = list(run)
        if is_marker:
            text += "".join(tokenizer.spelling(ids[place]) for place in places)
        else:  # Decoded after what precedes it, so that a leading space survives.
            text += tokenizer.decode(ids[: places[-1] + 1])[len(tokenizer.decode(ids[: places[0]])) :]
    return text


def _shortened(text: str) -> str:
    half = LONGEST_SHOWN_PART // 2
    return text if len(text) <= LONGEST_SHOWN_PART else f"{text[:half]} [...] {text[-half:]}"
