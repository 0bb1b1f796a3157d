"""From settings to the plan: the recipe fills in whatever the flags leave open."""

import math
from typing import Any

from llama_small.config.architecture import PROJECTIONS, Architecture, Lora
from llama_small.config.own_code import OWN_CODE_SETTINGS, is_own_code, reference_from_anywhere
from llama_small.config.plan import Plan, Size
from llama_small.config.settings import Settings
from llama_small.config.tuning_settings import TuningSettings
from llama_small.errors import UserError
from llama_small.recipes import RECIPES, fast, llama
from llama_small.training.sampled_softmax import is_worth_sampling

# With no length flag, smaller data is repeated to reach this size, within a limit.
ENOUGH_TOKENS = 1_500_000
ENOUGH_EXAMPLES = 3000
MOST_DEFAULT_EPOCHS = 5
# `fast` regularizes by itself, and so gains from more repeats.
ENOUGH_FAST_TOKENS = 3_500_000
MOST_FAST_EPOCHS = 12
ENDLESS_CORPUS = Size(tokens=1 << 50)


class WarmupError(UserError):
    def __init__(self, warmup: str, steps: int) -> None:
        super().__init__(warmup, steps)
        self.reason = f"--warmup {warmup} lasts as long as the whole run of {steps:,} steps"

    def __str__(self) -> str:
        return f"{self.reason}. Shorten it (such as --warmup 5%) or train for longer."


def recipe_name(settings: Settings) -> str:
    return settings.optimization.recipe or ("llama" if settings.base else "fast")


def default_epochs(settings: Settings, size: Size) -> int:
    if recipe_name(settings) == "fast":
        return min(MOST_FAST_EPOCHS, max(1, round(ENOUGH_FAST_TOKENS / size.tokens)))
    enough = ENOUGH_EXAMPLES / size.examples if size.examples else ENOUGH_TOKENS / size.tokens
    return min(MOST_DEFAULT_EPOCHS, max(1, round(enough)))


def run_tokens(settings: Settings, seq_len: int, size: Size) -> int:
    """The length of the run, as the recipes see it."""
    length = settings.length
    if length.max_steps and (batch_size := _decided_batch_size(settings)):
        return length.max_steps * batch_size * seq_len
    epoch = size.tokens if size.examples else (size.tokens - 1) // seq_len * seq_len
    return length.max_tokens or round((length.epochs or default_epochs(settings, size)) * epoch)


def make_plan(settings: Settings, architecture: Architecture, size: Size, first_step: int = 0) -> Plan:
    tokens = run_tokens(settings, architecture.seq_len, size)
    lora = _lora(settings.tuning)
    recipe = recipe_name(settings)
    if settings.base:
        defaults = llama.continuing_defaults(architecture, bool(size.examples), bool(lora))
    else:
        defaults = RECIPES[recipe].defaults(architecture, tokens, size.tokens, _decided_batch_size(settings))
    if first_step and recipe == "fast" and not settings.base:
        if settings.optimization.decay_fraction is None:
            defaults["scheduler"] = "linear"
        if settings.optimization.lr is None:
            trained = first_step * defaults["batch_size"] * architecture.seq_len
            defaults |= fast.extending_rates(defaults, new_share=1 - trained / tokens)
    flags = vars(settings.optimization) | {"dropout": settings.model.dropout}
    given = {name: value for name, value in flags.items() if value is not None}
    values: dict[str, Any] = defaults | given | {"recipe": recipe, "variant": settings.model.variant}
    for name in OWN_CODE_SETTINGS:
        if is_own_code(values[name]):
            values[name] = reference_from_anywhere(values[name])

    if size.examples and (values["input_noise"] or values["short_start"]):
        raise UserError("--input-noise and --short-start are for plain text, not examples: drop the flag.")
    example_tokens = size.tokens / size.examples if size.examples else None
    batch_tokens = values["batch_size"] * (example_tokens or architecture.seq_len)
    steps = settings.length.max_steps or max(1, math.ceil(round(tokens / batch_tokens, 9)))
    if steps <= first_step:
        raise UserError(
            f"--extend takes the new total length. This one is {steps:,} steps, and the run already has "
            f"{first_step:,} ({round(first_step * batch_tokens):,} tokens)."
        )
    warmup_steps = _warmup_steps(values.pop("warmup"), steps - first_step)

    # A value without an effect must not make another experiment.
    if values["loss"] == "sampled" and not is_worth_sampling(architecture, round(batch_tokens)):
        values["loss"] = "exact"
    if values["scheduler"] != "wsd":
        values["decay_fraction"] = 0.0
    if values["scheduler"] == "constant":
        values["min_lr_ratio"] = 0.0
    if first_step:
        values["short_start"] = 0.0
    if values["optimizer"] != "muon":
        values |= {"table_lr_ratio": 1.0, "head_decay": 0.0}
    if is_own_code(values["optimizer"]):
        values |= dict.fromkeys(["weight_decay", "beta1", "beta2"], 0.0)
    return Plan(
        architecture,
        steps=steps,
        warmup_steps=warmup_steps,
        first_step=first_step,
        example_tokens=example_tokens,
        lora=lora,
        **values,
    )


def token_budget(settings: Settings, plan: Plan) -> int | None:
    """What the run needs of a corpus, if the flags alone decide it."""
    length = settings.length
    return length.read_tokens or length.max_tokens or (plan.tokens if length.max_steps else None)


def _decided_batch_size(settings: Settings) -> int | None:
    """A batch that grew with --max-steps would make the run's cost grow faster than its steps."""
    if settings.optimization.batch_size or not settings.length.max_steps:
        return settings.optimization.batch_size
    return RECIPES[recipe_name(settings)].BATCH_SIZE


def _warmup_steps(warmup: str, steps: int) -> int:
    warmup_steps = int(float(warmup[:-1]) * steps / 100 if warmup.endswith("%") else float(warmup))
    if warmup_steps >= steps:
        raise WarmupError(warmup, steps)
    return warmup_steps


def _lora(tuning: TuningSettings | None) -> Lora | None:
    if not (tuning and tuning.lora):
        return None
    rank = tuning.lora_rank or 16
    given = set(tuning.lora_targets or "qkvo")
    targets = tuple(name for name, path in PROJECTIONS.items() if given & {name, path.split(".")[0], "all"})
    return Lora(rank, tuning.lora_alpha or 2.0 * rank, tuning.lora_dropout or 0.0, targets)
