"""What each recipe chooses when a flag is not given."""

import math
from typing import Any

from llama_small.config.architecture import Architecture

LLAMA = {
    "scheduler": "cosine",
    "warmup": "5%",
    "lr": 1e-3,
    "decay_fraction": 0.2,
    "weight_decay": 0.1,
    "beta1": 0.9,
    "beta2": 0.95,
    "clip": 1.0,
    "loss": "exact",
    "batch_size": 128,
}

# `fast` was tuned at this width and budget, and is scaled from there.
TUNED_DIM, TUNED_TOKENS, TUNED_BATCH_TOKENS, TUNED_LR = 256, 700_000, 2048, 3e-3
SMALL_CORPUS_TOKENS = 300_000
# Below this share of a step's arithmetic, the saving isn't worth an estimated loss.
SMALLEST_SAMPLING_GAIN = 0.1


def recipe_defaults(
    recipe: str, architecture: Architecture, tokens: int, corpus_tokens: int
) -> dict[str, Any]:
    """`tokens` is how many the run trains on."""
    if recipe == "llama":
        return LLAMA
    longer = max(1.0, tokens / TUNED_TOKENS)
    rows = TUNED_BATCH_TOKENS * math.sqrt(longer) / architecture.seq_len
    # Muon memorizes a small corpus within a few epochs, unless decay makes it forget within one.
    repeats = max(0.0, tokens / corpus_tokens - 1) * min(1.0, math.sqrt(SMALL_CORPUS_TOKENS / corpus_tokens))
    return {
        "scheduler": "wsd",
        "warmup": "3%",
        "lr": float(f"{TUNED_LR * math.sqrt(TUNED_DIM / architecture.dim) * longer**-0.15:.2g}"),
        "decay_fraction": 0.7,
        "weight_decay": round(min(0.15 + 0.2 * repeats, 1.5), 2),
        "beta1": 0.85,
        "beta2": 0.95,
        "clip": 0.0,
        "loss": "sampled",
        "batch_size": 2 ** max(0, round(math.log2(rows))),
    }


def continuing_defaults(architecture: Architecture, has_examples: bool, has_lora: bool) -> dict[str, Any]:
    """For trained weights. A step of AdamW changes a layer's output in proportion to its width."""
    return LLAMA | {
        "scheduler": "linear",
        "warmup": "3%",
        "lr": float(f"{(0.3 if has_lora else 0.06) / architecture.dim:.1g}"),
        "weight_decay": 0.0,
        "beta2": 0.99,
        "batch_size": 16 if has_examples else max(1, 4096 // architecture.seq_len),
    }


def fast_batch_tokens(steps: int) -> float:
    """The batch that `fast` would choose for a run that then has this many steps."""
    return TUNED_BATCH_TOKENS * max(1.0, steps * TUNED_BATCH_TOKENS / TUNED_TOKENS)


def candidate_count(architecture: Architecture, batch_tokens: int) -> int | None:
    """Pieces for a sampled softmax to score, or None if scoring all costs about the same."""
    # The distinct pieces in a text grow at about this power of its length (Heaps' law).
    count = 512 * max(2, round(4 * (batch_tokens / 2048) ** 0.6))
    gain = 1 - architecture.training_flops(count) / architecture.training_flops()
    return count if gain >= SMALLEST_SAMPLING_GAIN else None
