"""From settings to the experiment: every number that decides a run's result."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from llama_small.config.architecture import PRESETS, PROJECTIONS, Architecture, Lora
from llama_small.config.fields import flag_name
from llama_small.config.recipes import (
    candidate_count,
    continuing_defaults,
    fast_batch_tokens,
    recipe_defaults,
)
from llama_small.config.schedules import Schedule
from llama_small.config.settings import ModelSettings, Settings
from llama_small.config.tuning_settings import TuningSettings
from llama_small.errors import UserError

# With no length flag, a smaller corpus is repeated to reach this many tokens, within a limit.
ENOUGH_TOKENS, MOST_DEFAULT_EPOCHS = 1_500_000, 5
ENOUGH_EXAMPLES = 3000
LONGEST_DEFAULT_ROW = 1024  # when a trained model goes on with plain text
# A sampled softmax ends on more candidates, which removes most of its bias for little time.
FINISH_SHARE, FINISH_CANDIDATES = 0.2, 4


class WarmupError(UserError):
    """The warmup outlasts the run."""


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
    example_tokens: float | None = None  # the mean, where a row is an example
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

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.scheduler, self.steps, self.warmup_steps, self.min_lr_ratio, self.decay_fraction)

    def scored_pieces(self, step: int) -> int:
        """How many pieces the softmax scores in training."""
        count = candidate_count(self.architecture, self.batch_tokens) if self.loss == "sampled" else None
        if count and step >= (1 - FINISH_SHARE) * self.steps:
            count *= FINISH_CANDIDATES
        return min(count or self.architecture.vocab_size, self.architecture.vocab_size)

    def flops_per_token(self, step: int) -> float:
        """In training's matrix products. Frozen weights need no gradient, which saves a third."""
        model = dataclasses.replace(self.architecture, seq_len=round(self.sequence_tokens))
        return model.training_flops(self.scored_pieces(step)) * (2 / 3 if self.lora else 1)

    def identity(self) -> dict[str, Any]:
        """Leaves out what is unset, so that a new kind of setting renames no stored run."""
        return dataclasses.asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})

    def as_settings(self) -> dict[str, Any]:
        """Values of the flags that give this plan, whatever the defaults."""
        values = dataclasses.asdict(self)
        shape = values.pop("architecture")
        values |= {name: shape[name] for name in [*PRESETS["tiny"], "tie_embeddings"]}
        del values["example_tokens"]
        if lora := values.pop("lora"):
            values |= {f"lora_{name}": value for name, value in lora.items()}
            values |= {"lora": True, "lora_targets": list(lora["targets"])}
        length = {"epochs": None, "max_tokens": None, "max_steps": values.pop("steps")}
        warmup = str(values.pop("warmup_steps"))
        return values | length | {"warmup": warmup}


def make_architecture(settings: ModelSettings, vocab_size: int) -> Architecture:
    preset = PRESETS[settings.preset]
    shape: dict[str, Any] = {name: getattr(settings, name) or value for name, value in preset.items()}
    if not settings.kv_heads:
        is_grouped = preset["kv_heads"] < preset["heads"]
        shape["kv_heads"] = math.gcd(preset["kv_heads"], shape["heads"]) if is_grouped else shape["heads"]
    if not settings.hidden_dim:
        shape["hidden_dim"] = 16 * math.ceil(preset["hidden_dim"] * shape["dim"] / preset["dim"] / 16)
    return Architecture(vocab_size=vocab_size, tie_embeddings=settings.tie_embeddings, **shape)


def continued_architecture(
    settings: ModelSettings, base: Architecture, row: int | None = None
) -> Architecture:
    """`base` as this run trains it. `row` is the longest example."""
    for name in [*PRESETS["tiny"], "tie_embeddings"]:
        if name != "seq_len" and (given := getattr(settings, name)) and given != getattr(base, name):
            raise UserError(
                f"the model to go on from has {flag_name(name)} {getattr(base, name)}: drop the flag."
            )
    if settings.preset != ModelSettings().preset:
        raise UserError("the model to go on from has its own shape: drop --preset.")
    seq_len = row or settings.seq_len or min(base.context, LONGEST_DEFAULT_ROW)
    return dataclasses.replace(base, seq_len=seq_len, earlier_context=base.context)


def default_epochs(size: Size) -> int:
    enough = ENOUGH_EXAMPLES / size.examples if size.examples else ENOUGH_TOKENS / size.tokens
    return min(MOST_DEFAULT_EPOCHS, max(1, round(enough)))


def run_tokens(settings: Settings, seq_len: int, size: Size) -> int:
    """The length of the run, as the recipes see it."""
    length, rows = settings.length, settings.optimization.batch_size
    if length.max_steps:
        return round(length.max_steps * (rows * seq_len if rows else fast_batch_tokens(length.max_steps)))
    epoch = size.tokens if size.examples else (size.tokens - 1) // seq_len * seq_len
    return length.max_tokens or round((length.epochs or default_epochs(size)) * epoch)


def make_plan(settings: Settings, architecture: Architecture, size: Size) -> Plan:
    tokens, lora = run_tokens(settings, architecture.seq_len, size), _lora(settings.tuning)
    recipe = settings.optimization.recipe or ("llama" if settings.base else "fast")
    if settings.base:
        defaults = continuing_defaults(architecture, bool(size.examples), bool(lora))
    else:
        defaults = recipe_defaults(recipe, architecture, tokens, size.tokens)
    given = {name: value for name, value in vars(settings.optimization).items() if value is not None}
    values: dict[str, Any] = defaults | given | {"recipe": recipe, "lora": lora}
    if size.examples:
        values["example_tokens"] = size.tokens / size.examples
    batch_tokens = values["batch_size"] * values.get("example_tokens", architecture.seq_len)
    steps = settings.length.max_steps or max(1, math.ceil(round(tokens / batch_tokens, 9)))
    warmup = values.pop("warmup")
    warmup_steps = int(float(warmup[:-1]) * steps / 100 if warmup.endswith("%") else float(warmup))
    if warmup_steps >= steps:
        raise WarmupError(
            f"--warmup {warmup} lasts as long as the whole run of {steps:,} steps. "
            "Shorten it (such as --warmup 5%) or train for longer."
        )
    # A value without an effect must not make another experiment.
    if not candidate_count(architecture, round(batch_tokens)):
        values["loss"] = "exact"
    if values["scheduler"] != "wsd":
        values["decay_fraction"] = 0.0
    if values["scheduler"] == "constant":
        values["min_lr_ratio"] = 0.0
    return Plan(architecture, settings.model.dropout, steps=steps, warmup_steps=warmup_steps, **values)


def provisional_plan(settings: Settings, architecture: Architecture) -> Plan:
    """The plan for an endless corpus. Making it checks the flags against each other before any work."""
    return make_plan(settings, architecture, Size(tokens=1 << 50))


def token_budget(settings: Settings, plan: Plan) -> int | None:
    """What the run trains on, if the flags alone decide it."""
    return settings.length.max_tokens or (plan.tokens if settings.length.max_steps else None)


def _lora(tuning: TuningSettings | None) -> Lora | None:
    if not (tuning and tuning.lora):
        return None
    rank, given = tuning.lora_rank or 16, tuning.lora_targets or tuple("qkvo")
    targets = tuple(
        name for name, path in PROJECTIONS.items() if {name, path.split(".")[0], "all"} & {*given}
    )
    return Lora(rank, tuning.lora_alpha or 2.0 * rank, tuning.lora_dropout or 0.0, targets)
