"""The plan: every number that decides a run's result. `training/planning.py` makes it from the settings."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from llama_small.config.architecture import PRESETS, Architecture, Lora
from llama_small.config.fields import flag_name
from llama_small.config.settings import SHAPE_SETTINGS, ModelSettings
from llama_small.errors import UserError

LONGEST_DEFAULT_SEQUENCE = 1024  # when a trained model goes on with plain text


class Size(NamedTuple):
    """Of the training data."""

    tokens: int
    examples: int | None = None  # plain text has none
    longest_example: int | None = None


@dataclass(frozen=True)
class Plan:
    architecture: Architecture
    dropout: float
    recipe: str
    optimizer: str
    steps: int
    batch_size: int
    scheduler: str
    warmup_steps: int
    lr: float
    table_lr_ratio: float
    min_lr_ratio: float
    decay_fraction: float
    weight_decay: float
    head_decay: float
    input_noise: float
    short_start: float
    beta1: float
    beta2: float
    clip: float
    loss: str
    seed: int
    variant: str = "none"
    first_step: int = 0  # above 0 where it extends a run
    example_tokens: float | None = None  # the mean, where a sequence is an example
    lora: Lora | None = None

    @property
    def sequence_tokens(self) -> float:
        return self.example_tokens or self.architecture.seq_len

    @property
    def batch_tokens(self) -> int:
        return round(self.batch_size * self.sequence_tokens)

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_tokens

    def seq_len_at(self, step: int) -> int:
        """A new model can't use a long context yet, and short sequences cost less."""
        seq_len = self.architecture.seq_len
        return seq_len // math.gcd(seq_len, 4) if step < self.short_start * self.steps else seq_len

    def as_settings(self) -> dict[str, Any]:
        """Values of the flags that give this plan, whatever the defaults."""
        values = dataclasses.asdict(self)
        shape = values.pop("architecture")
        values |= {name: shape[name] for name in SHAPE_SETTINGS}
        del values["example_tokens"], values["first_step"]
        if lora := values.pop("lora"):
            values |= {f"lora_{name}": value for name, value in lora.items()}
            values |= {"lora": True, "lora_targets": list(lora["targets"])}
        length = {"epochs": None, "max_tokens": None, "time": None, "max_steps": values.pop("steps")}
        warmup = str(values.pop("warmup_steps"))
        return values | length | {"warmup": warmup}


def make_architecture(settings: ModelSettings, vocab_size: int) -> Architecture:
    preset = PRESETS[settings.preset]
    given = {name: value for name in SHAPE_SETTINGS if (value := getattr(settings, name)) is not None}
    shape: dict[str, Any] = preset | given
    if not settings.kv_heads:
        is_grouped = preset["kv_heads"] < preset["heads"]
        shape["kv_heads"] = math.gcd(preset["kv_heads"], shape["heads"]) if is_grouped else shape["heads"]
    if not settings.hidden_dim:
        shape["hidden_dim"] = 16 * math.ceil(preset["hidden_dim"] * shape["dim"] / preset["dim"] / 16)
    return Architecture(vocab_size=vocab_size, **shape)


def continued_architecture(
    settings: ModelSettings, base: Architecture, longest_example: int | None = None
) -> Architecture:
    """`base` as this run trains it."""
    for name in SHAPE_SETTINGS:
        given = getattr(settings, name)
        if name != "seq_len" and given and given != getattr(base, name):
            raise UserError(
                f"the model to go on from has {flag_name(name)} {getattr(base, name)}: drop the flag."
            )
    if settings.preset != ModelSettings().preset:
        raise UserError("the model to go on from has its own shape: drop --preset.")
    seq_len = longest_example or settings.seq_len or min(base.context, LONGEST_DEFAULT_SEQUENCE)
    return dataclasses.replace(base, seq_len=seq_len, earlier_context=base.context)
