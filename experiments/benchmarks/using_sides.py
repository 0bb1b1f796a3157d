"""One side's generation or scoring, timed inside its process after a warm-up. It prints one line of JSON."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def best_rate(tokens_of: Callable[[], int], repeats: int = 3) -> float:
    """The first call also warms up."""
    rates = []
    for _ in range(repeats):
        start = time.perf_counter()
        rates.append(tokens_of() / (time.perf_counter() - start))
    return max(rates)


def their_model(folder: str, bf16: bool) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16 if bf16 else torch.float32).to(
        DEVICE
    )
    return model, AutoTokenizer.from_pretrained(folder, padding_side="left")


def our_generation(folder: str, prompts: list[str], new_tokens: int) -> float:
    from llama_small.api import load

    model = load(folder)
    return best_rate(
        lambda: sum(one.tokens for one in model.complete(prompts, temperature=0, max_new_tokens=new_tokens))
    )


def their_generation(folder: str, prompts: list[str], new_tokens: int, bf16: bool) -> float:
    model, tokenizer = their_model(folder, bf16)
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(DEVICE)
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    return best_rate(lambda: model.generate(**inputs, **lengths, do_sample=False)[:, -new_tokens:].numel())


@torch.inference_mode()
def their_scoring(folder: str, file: str, seq_len: int, rows: int, bf16: bool) -> dict[str, float]:
    """The usual loop. It is timed from outside, like our command."""
    model, tokenizer = their_model(folder, bf16)
    ids = torch.tensor(tokenizer(Path(file).read_text("utf-8")).input_ids, device=DEVICE)
    batches = ids[: len(ids) // seq_len * seq_len].view(-1, seq_len).split(rows)
    # Tensors kept from each pass would fragment the heap.
    losses = [model(batch, labels=batch, use_cache=False).loss.item() * len(batch) for batch in batches]
    return {"loss": sum(losses) / (len(ids) // seq_len), "tokens": len(ids)}


def our_surprisals(folder: str, texts: list[str]) -> float:
    from llama_small.api import load

    model = load(folder)
    return best_rate(lambda: sum(len(score.surprisals) for score in model.score(texts)))


@torch.inference_mode()
def their_surprisals(folder: str, texts: list[str], rows: int) -> float:
    """Texts of like length go into one pass."""
    model, tokenizer = their_model(folder, bf16=False)

    def score() -> int:
        encoded = sorted(map(torch.tensor, tokenizer(texts).input_ids), key=len)
        for start in range(0, len(encoded), rows):
            ids = torch.nn.utils.rnn.pad_sequence(encoded[start : start + rows], batch_first=True).to(DEVICE)
            logits = model(ids[:, :-1], use_cache=False).logits
            logits.log_softmax(-1).gather(2, ids[:, 1:, None]).tolist()
        return sum(len(ids) - 1 for ids in encoded)

    return best_rate(score)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
