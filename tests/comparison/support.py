import itertools
import math
from pathlib import Path

import numpy as np

from llama_small.comparison.trials import Trial


def trial(point, seed, score, validation="text", **fields):
    config = {
        "settings": {"recipe": "fast", "lr": float(point.get("lr", 0.003)), "seq_len": 128},
        "requested": {},
        "fingerprints": {"validation": validation, "tokenizer": "t", "data": "d"},
        "source": {},
    }
    events = [{"step": 1, "tokens": 1, "val_loss": score}]
    return Trial(Path("x"), "finished", config, events=events, points=[point], seed=seed, **fields)


def made_up(scores, validation="text"):
    """Trials over as many two-valued axes as the rows of `scores` need."""
    axes = "abcd"[: int(math.log2(len(scores)))]
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product("01", repeat=len(axes))]
    return [
        trial(point, seed, score, validation)
        for point, row in zip(points, scores, strict=True)
        for seed, score in enumerate(row)
        if not np.isnan(score)
    ]
