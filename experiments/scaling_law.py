"""Train small models along the ladder of --time, and fit the law in llama_small/training/scaling_law.py.

The same command goes on after a stop. Several copies of it share the runs between them.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from llama_small.api import UserError, train
from llama_small.config.architecture import Architecture
from llama_small.config.settings import Settings
from llama_small.training.request import Request
from llama_small.training.scaling_law import LADDER, LAW, Law
from llama_small.training.signals import StoppedError

# A width on the ladder, and tokens.
FITTED = [(dim, tokens) for dim in (32, 64, 96) for tokens in (0.4e6, 1.2e6, 3e6)]
HELD_OUT = (128, 3e6)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True, help="a corpus of 10M tokens or more, with a validation split")
parser.add_argument("--scale", type=float, default=1, help="train for this many times as long")
parser.add_argument("--out", type=Path, default=Path("runs/scaling-law"))
flags = parser.parse_args()


def measure(dim: int, tokens: float) -> tuple[float, float, float, float]:
    """Parameters, tokens, the corpus's tokens, and bits per byte."""
    rung = next(rung for rung in LADDER if rung.dim == dim)
    values = rung._asdict() | {"data": flags.data, "val_bytes": "128KiB"}
    values |= {"max_tokens": round(tokens * flags.scale), "eval_every": 10**9}
    summary = train(**values, out=flags.out / f"{dim}-{values['max_tokens']}").summary
    parameters = Architecture(**rung._asdict(), kv_heads=rung.heads).parameters
    corpus_tokens = Request.of(Settings.of(**values)).open_data().size.tokens
    return parameters, summary["tokens"], corpus_tokens, summary["final_val_bits_per_byte"]


measured = {}
for point in [HELD_OUT, *FITTED]:
    try:
        measured[point] = measure(*point)
    except StoppedError as error:
        raise SystemExit(str(error)) from None
    except UserError as error:  # Another copy may be training it.
        print(f"Left out for now: {error}")
if len(measured) <= len(FITTED):
    raise SystemExit("Run this again when all runs have ended.")


def error_of(law: Law, point: tuple[int, float]) -> float:
    *sizes, bits_per_byte = measured[point]
    return law.bits_per_byte(*sizes) / bits_per_byte - 1


def errors(logs: np.ndarray) -> list[float]:
    law = Law(*np.exp(logs), LAW.useful_repeats)
    return [error_of(law, point) for point in FITTED]


fit = least_squares(errors, np.log(LAW[:-1]))
law = Law(*(float(f"{value:.3g}") for value in np.exp(fit.x)), LAW.useful_repeats)
print(f"{'parameters':>12}{'tokens':>12}{'epochs':>8}{'bits per byte':>15}{'error':>8}")
for point in [*FITTED, HELD_OUT]:
    parameters, tokens, corpus_tokens, bits = measured[point]
    epochs = tokens / corpus_tokens
    print(f"{parameters:>12,}{tokens:>12,}{epochs:>8.2f}{bits:>15.4f}{error_of(law, point):>8.1%}")
print(f"The last run played no part in the fit.\nLAW = {law}")
