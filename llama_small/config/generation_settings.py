"""The settings of using a model."""

from dataclasses import dataclass

from llama_small.config import fields as parse
from llama_small.config.fields import Checked, setting
from llama_small.config.tuning_settings import Fields
from llama_small.errors import UserError

ANSWER_TOKENS = 400  # the most that a checked answer gets by default
GGUF_TYPES = ("f16", "f32", "q8_0")
LIKELIHOOD_TASKS = ("pairs", "choice", "last-word")


@dataclass(frozen=True)
class GenerationSettings(Checked):
    max_new_tokens: int = setting(200, parse.count, "stop after this many tokens")
    temperature: float = setting(0.8, parse.non_negative, "0 always takes the likeliest token")
    top_k: int = setting(50, parse.whole, "draw from this many likeliest tokens; 0 is all")
    top_p: float = setting(1.0, parse.share, "draw from the likeliest tokens that hold this much mass")
    repetition_penalty: float = setting(1.0, parse.positive, "above 1, tokens already seen are less likely")
    num_beams: int = setting(1, parse.count, "search this many beams instead of drawing")
    length_penalty: float = setting(
        1.0, parse.number("a number", lambda value: abs(value) < 20), "a beam's score is over length^this"
    )
    stop: tuple[str, ...] = setting((), parse.text, "end before any of these texts", many=True)
    num_samples: int = setting(1, parse.count, "completions of each prompt")
    seed: int = setting(0, parse.whole, "seed of the draws")
    batch_size: int = setting(32, parse.count, "completions decoded at once")

    def __post_init__(self) -> None:
        super().__post_init__()
        if 1 < self.num_beams < self.num_samples:
            raise UserError(f"--num-samples {self.num_samples} needs at least as many --num-beams.")
        if self.num_samples > 1 and self.num_beams == 1 and self.temperature == 0:
            raise UserError("with --temperature 0, all --num-samples would be the same. Raise it.")


@dataclass(frozen=True)
class ScoringSettings(Checked):
    seq_len: int | None = setting(
        None, parse.count, "tokens in a sequence (default: the context, up to 2048)"
    )
    prompt_field: str | None = setting(None, parse.text, "field with the prompt (default: recognised)")
    response_field: str | None = setting(None, parse.text, "field with the response (default: answer)")
    ignore_fields: tuple[str, ...] = setting(
        (), parse.text, "fields of records or turns to leave out", many=True
    )
    literal_markers: bool = setting(False, parse.switch, "read special tokens in the data as ordinary text")
    max_dropped: float = setting(0.1, parse.share, "largest share of examples that may be too long to score")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.response_field and not self.prompt_field:
            raise UserError("--response-field needs --prompt-field.")

    @property
    def fields(self) -> Fields:
        response = (self.response_field or "answer") if self.prompt_field else None
        return Fields(self.prompt_field, response, self.ignore_fields, self.literal_markers)
