"""From the next position's logits to a piece."""

import torch
from torch import Tensor

from llama_small.config.generation import GenerationSettings


def choose(logits: Tensor, settings: GenerationSettings, generator: torch.Generator) -> int:
    if settings.temperature == 0:
        return int(logits.argmax())
    ranked, pieces = logits.float().cpu().topk(min(settings.top_k or len(logits), len(logits)))
    probabilities = ((ranked - ranked[0]) / settings.temperature).softmax(-1)
    # The piece that takes the total past top_p is kept, so one always is.
    probabilities[1:][probabilities.cumsum(-1)[:-1] >= settings.top_p] = 0
    return int(pieces[torch.multinomial(probabilities, 1, generator=generator)])
