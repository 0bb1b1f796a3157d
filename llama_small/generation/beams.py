"""Beam search, with transformers' scoring and its rule for stopping."""

from collections.abc import Callable, Collection

import torch

from llama_small.config.generation_settings import GenerationSettings
from llama_small.generation.decoder import Decoder, Predictor
from llama_small.generation.sampling import penalize_
from llama_small.model.argmax import likeliest


@torch.inference_mode()
def beam_search(
    predictor: Predictor,
    prompt: list[int],
    stop_ids: Collection[int],
    has_stop_text: Callable[[list[int]], bool],
    settings: GenerationSettings,
) -> list[list[int]]:
    """The new ids of the best completions, the best first."""
    width = settings.num_beams
    decoder = Decoder(predictor, [prompt] * width)
    beams = [(-torch.inf if row else 0.0, list[int]()) for row in range(width)]
    finished: list[tuple[float, list[int]]] = []
    for length in range(1, settings.max_new_tokens + 1):
        scores = decoder.logits().float().log_softmax(-1)
        penalize_(scores, [prompt + ids for _, ids in beams], settings.repetition_penalty)
        scores += scores.new_tensor([total for total, _ in beams])[:, None]
        # Enough candidates to fill the beams even if each beam ends in every way.
        totals, places = likeliest(scores.view(1, -1), min((1 + len(stop_ids)) * width, scores.numel()))
        divisor = length**settings.length_penalty
        earlier = beams
        beams = []
        sources = []
        for rank, (total, place) in enumerate(zip(totals[0].tolist(), places[0].tolist(), strict=True)):
            source, token = divmod(place, scores.size(1))
            ids = [*earlier[source][1], token]
            if token in stop_ids or length == settings.max_new_tokens or has_stop_text(ids):
                if rank < width:
                    finished.append((total / divisor, ids))
            elif len(beams) < width:
                beams.append((total, ids))
                sources.append(source)
        finished = sorted(finished, key=lambda beam: -beam[0])[:width]
        if not beams or (len(finished) == width and beams[0][0] / divisor <= finished[-1][0]):
            break
        width_now = min(len(beams), len(earlier))
        beams = beams[:width_now]
        decoder.rearrange(sources[:width_now])
        for row, (_, ids) in enumerate(beams):
            decoder.append(row, ids[-1])
    return [ids for _, ids in finished]
