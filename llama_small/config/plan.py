"""From settings to the experiment: every number that decides a run's result."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from llama_small.config.architecture import PRESETS, Architecture
from llama_small.config.recipes import candidate_count, fast_batch_tokens, recipe_defaults
from llama_small.config.schedules import Schedule
from llama_small.config.settings import ModelSettings, Settings
from llama_small.errors import UserError

# With no length flag, a smaller corpus is repeated to reach this many tokens, within a limit.
ENOUGH_TOKENS, MOST_DEFAULT_EPOCHS = 1_500_000, 5
# A sampled softmax ends on more candidates, which removes most of its bias for little time.
FINISH_SHARE, FINISH_CANDIDATES = 0.2, 4


@dataclass(frozen=True)
class Plan:
    architecture: Architecture
    dropout: float
    recipe: str
    steps: int
    batch_size: int
    scheduler: str
    warmup_steps: int
    lr: float
    min_lr_ratio: float
    decay_fraction: float
    weight_decay: float
    beta1: float
    beta2: float
    clip: float
    loss: str
    seed: int

    @property
    def batch_tokens(self) -> int:
        return self.batch_size * self.architecture.seq_len

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_tokens

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.scheduler, self.steps, self.warmup_steps, self.min_lr_ratio, self.decay_fraction)

    def scored_pieces(self, step: int) -> int:
        """How many pieces the softmax scores in training."""
        count = candidate_count(self.architecture, self.batch_tokens) if self.loss == "sampled" else None
        if count and step >= (1 - FINISH_SHARE) * self.steps:
            count *= FINISH_CANDIDATES
        return min(count or self.architecture.vocab_size, self.architecture.vocab_size)

    def as_settings(self) -> dict[str, Any]:
        """Values of the flags that give this plan, whatever the defaults."""
        values = dataclasses.asdict(self)
        shape = values.pop("architecture")
        values |= {name: shape[name] for name in [*PRESETS["tiny"], "tie_embeddings"]}
        length = {"epochs": None, "max_tokens": None, "max_steps": values.pop("steps")}
        warmup = str(values.pop("warmup_steps"))
        return values | length | {"warmup": warmup}


def make_architecture(settings: ModelSettings, vocab_size: int) -> Architecture:
    preset = PRESETS[settings.preset]
    shape = {name: getattr(settings, name) or value for name, value in preset.items()}
    if not settings.kv_heads:
        is_grouped = preset["kv_heads"] < preset["heads"]
        shape["kv_heads"] = math.gcd(preset["kv_heads"], shape["heads"]) if is_grouped else shape["heads"]
    if not settings.hidden_dim:
        shape["hidden_dim"] = 16 * math.ceil(preset["hidden_dim"] * shape["dim"] / preset["dim"] / 16)
    return Architecture(vocab_size=vocab_size, tie_embeddings=settings.tie_embeddings, **shape)


def make_plan(settings: Settings, vocab_size: int, corpus_tokens: int) -> Plan:
    architecture, length = make_architecture(settings.model, vocab_size), settings.length
    seq_len = architecture.seq_len
    if length.max_steps:
        rows = settings.optimization.batch_size
        tokens = round(length.max_steps * (rows * seq_len if rows else fast_batch_tokens(length.max_steps)))
    else:
        epochs = length.epochs or min(MOST_DEFAULT_EPOCHS, max(1, round(ENOUGH_TOKENS / corpus_tokens)))
        tokens = length.max_tokens or round(epochs * ((corpus_tokens - 1) // seq_len * seq_len))

    given = {name: value for name, value in vars(settings.optimization).items() if value is not None}
    values = recipe_defaults(settings.optimization.recipe, architecture, tokens, corpus_tokens) | given
    batch_tokens = values["batch_size"] * seq_len
    steps = length.max_steps or max(1, math.ceil(tokens / batch_tokens))
    warmup = values.pop("warmup")
    warmup_steps = int(float(warmup[:-1]) * steps / 100 if warmup.endswith("%") else float(warmup))
    if warmup_steps >= steps:
        raise UserError(
            f"--warmup {warmup} lasts as long as the whole run of {steps:,} steps. "
            "Shorten it (such as --warmup 5%) or train for longer."
        )
    # A value without an effect must not make another experiment.
    if not candidate_count(architecture, batch_tokens):
        values["loss"] = "exact"
    if values["scheduler"] != "wsd":
        values["decay_fraction"] = 0.0
    if values["scheduler"] == "constant":
        values["min_lr_ratio"] = 0.0
    return Plan(architecture, settings.model.dropout, steps=steps, warmup_steps=warmup_steps, **values)


def provisional_plan(settings: Settings, vocab_size: int) -> Plan:
    """The plan for an endless corpus. Making it checks the flags against each other before any work."""
    return make_plan(settings, vocab_size, corpus_tokens=1 << 50)


def token_budget(settings: Settings, plan: Plan) -> int | None:
    """What the run trains on, if the flags alone decide it."""
    return settings.length.max_tokens or (plan.tokens if settings.length.max_steps else None)
