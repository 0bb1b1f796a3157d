"""The settings of generation."""

from dataclasses import dataclass

from llama_small.config import fields as parse
from llama_small.config.fields import Checked, setting


@dataclass(frozen=True)
class GenerationSettings(Checked):
    max_new_tokens: int = setting(200, parse.count, "stop after this many tokens")
    temperature: float = setting(0.8, parse.non_negative, "0 always takes the likeliest piece")
    top_k: int = setting(50, parse.whole, "draw from this many likeliest pieces; 0 is all")
    top_p: float = setting(1.0, parse.share, "draw from the likeliest pieces that hold this much mass")
    seed: int = setting(0, parse.whole, "seed of the draws")
