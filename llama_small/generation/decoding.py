"""Continuing a prompt, a token at a time."""

from collections.abc import Iterator

import torch

from llama_small.config.generation import GenerationSettings
from llama_small.generation.sampling import choose
from llama_small.model.transformer import Llama
from llama_small.tokenizer.pieces import Tokenizer

INCOMPLETE_CHARACTER = "\ufffd"


@torch.no_grad()
def generate_ids(model: Llama, prompt: list[int], eos_id: int, settings: GenerationSettings) -> Iterator[int]:
    """New ids, up to the end of the document. When the context fills, its last half is kept."""
    context, generator = model.architecture.seq_len, torch.Generator().manual_seed(settings.seed)
    ids, unseen, caches = list(prompt), prompt[-context:], model.new_caches(1)
    for _ in range(settings.max_new_tokens):
        if caches[0].length == context:
            unseen, caches = ids[-max(1, context // 2) :], model.new_caches(1)
        hidden = model(torch.tensor([unseen], device=model.head.device), caches)
        piece = choose(model.logits(hidden[0, -1]), settings, generator)
        if piece == eos_id:
            return
        ids.append(piece)
        unseen = [piece]
        yield piece


def generate_text(
    model: Llama, tokenizer: Tokenizer, prompt: str, settings: GenerationSettings
) -> Iterator[str]:
    """The text after `prompt` as it comes, in whole characters."""
    ids = [tokenizer.bos_id, *tokenizer.encode(prompt)]
    # A piece's text depends on the one before it, for the leading space and for a character's bytes.
    window = ids[-4:]
    shown = tokenizer.decode(window)
    for piece in generate_ids(model, ids, tokenizer.eos_id, settings):
        window.append(piece)
        text = tokenizer.decode(window)
        if not text.endswith(INCOMPLETE_CHARACTER):
            yield text[len(shown) :]
            window = window[-4:]
            shown = tokenizer.decode(window)
