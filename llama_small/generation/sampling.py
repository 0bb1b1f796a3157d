"""From the next position's logits, (rows, tokens), to a token for each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llama_small.config.generation_settings import GenerationSettings
from llama_small.model.argmax import best_tokens, likeliest


def choose(logits: Tensor, settings: GenerationSettings, draws: Sequence[float]) -> list[int]:
    """Each row brings its own uniform draw, so that its neighbours play no part."""
    if settings.temperature == 0 or settings.top_k == 1:
        return best_tokens(logits).tolist()
    ranked, tokens = likeliest(logits, min(settings.top_k or logits.size(1), logits.size(1)))
    ranked = ranked.float()
    totals = ((ranked - ranked[:, :1]) / max(settings.temperature, 1e-30)).exp().cumsum(-1)
    # The token that takes the total past top_p is kept, so one always is.
    last = torch.searchsorted(totals, totals[:, -1:] * settings.top_p)
    drawn = torch.searchsorted(totals, totals.gather(1, last) * totals.new_tensor(draws)[:, None])
    return tokens.gather(1, drawn).flatten().tolist()


def penalize_(scores: Tensor, histories: Sequence[Sequence[int]], penalty: float) -> Tensor:
    """Lower the scores of the tokens that each row has seen."""
    if penalty == 1:
        return scores
    for row, history in zip(scores, histories, strict=True):
        seen = torch.tensor(list(set(history)), device=row.device)
        row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
    return scores
