"""Every setting of a training run, declared once. Flags and config.json derive from these classes.

None means that the value is derived: see `training/planning.py`.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from llama_small.config import fields as parse
from llama_small.config.architecture import PRESETS, Architecture
from llama_small.config.data_settings import DataSettings
from llama_small.config.execution_settings import ExecutionSettings
from llama_small.config.fields import Checked, OneOf, flag_name, setting
from llama_small.config.own_code import OneOfOrOwn
from llama_small.config.schedules import SCHEDULERS
from llama_small.config.tuning_settings import TuningSettings
from llama_small.errors import UserError

LENGTH_SETTINGS = ("epochs", "max_steps", "max_tokens", "time")


@dataclass(frozen=True)
class ModelSettings(Checked):
    preset: str = setting("tiny", OneOf(tuple(PRESETS)), "model size; the flags below adjust it")
    dim: int | None = setting(None, parse.count, "width (default: the preset's)")
    layers: int | None = setting(None, parse.count, "number of blocks (default: the preset's)")
    heads: int | None = setting(None, parse.count, "query heads (default: the preset's)")
    kv_heads: int | None = setting(None, parse.count, "key and value heads (default: by --heads)")
    hidden_dim: int | None = setting(None, parse.count, "width inside the MLP (default: by --dim)")
    seq_len: int | None = setting(
        None, parse.count, "tokens in a sequence, and the model's context (default: the preset's)"
    )
    tie_embeddings: bool = setting(False, parse.switch, "use the embedding as the head")
    rope_theta: float | None = setting(None, parse.positive, "base of RoPE's wavelengths (default: 10000)")
    variant: str = setting("none", OneOfOrOwn(("none",)), "NAME(model) changes the model in place")
    dropout: float | None = setting(
        None, parse.below_one, "after attention and the MLP (default: 0, unless the text repeats)"
    )
    init_from: str | None = setting(None, parse.path, "go on training this run, model folder or Hub model")


@dataclass(frozen=True)
class LengthSettings(Checked):
    epochs: float | None = setting(
        None, parse.positive, "passes over the corpus (default: 1, or several on a small one)"
    )
    max_steps: int | None = setting(None, parse.count, "train for this many steps")
    max_tokens: int | None = setting(None, parse.count, "train on this many tokens, such as 1.5B")
    time: str | None = setting(
        None, parse.duration, "90s, 30m or 8h; it also picks whatever of the shape and vocabulary isn't given"
    )
    read_tokens: int | None = setting(
        None, parse.count, "of a huge corpus, read about this many tokens (default: what the run needs)"
    )
    extend: str | None = setting(None, parse.path, "go on from this finished run to a greater total length")

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [flag_name(name) for name in LENGTH_SETTINGS if getattr(self, name)]
        if len(given) > 1:
            raise UserError(f"{' and '.join(given)} each set the run's length: give only one.")


@dataclass(frozen=True)
class OptimizationSettings(Checked):
    recipe: str | None = setting(
        None,
        OneOf(("fast", "llama")),
        "first weights, and the defaults below, which are fast's and can be seen with --dry-run "
        "(default: fast, or llama with --init-from)",
    )
    optimizer: str | None = setting(
        None, OneOfOrOwn(("muon", "adamw")), "or NAME(parameters, lr) (default: muon)"
    )
    scheduler: str | None = setting(
        None, OneOfOrOwn(tuple(SCHEDULERS)), "shape of the learning rate, or NAME(progress) (default: wsd)"
    )
    warmup: str | None = setting(
        None, parse.steps_or_percent, "steps (2000) or a share of the run (default: 3%)"
    )
    lr: float | None = setting(
        None, parse.positive, "peak learning rate, on AdamW's scale (default: by the width and the length)"
    )
    table_lr_ratio: float | None = setting(
        None,
        parse.positive,
        "with muon, scales the learning rates of the embedding and the head (default: by the default --lr)",
    )
    min_lr_ratio: float = setting(0.0, parse.share, "last learning rate as a share of the peak")
    decay_fraction: float | None = setting(
        None, parse.share, "share of a wsd run spent decaying (default: 0.7)"
    )
    weight_decay: float | None = setting(
        None, parse.non_negative, "decoupled weight decay (default: by the steps and the epochs)"
    )
    head_decay: float | None = setting(
        None,
        parse.non_negative,
        "with muon, how fast the head decays, as a multiple of the blocks' pace "
        "(default: 0, or 1 if the text repeats)",
    )
    input_noise: float | None = setting(
        None,
        parse.below_one,
        "share of a text's input tokens that are replaced at random (default: 0, unless the text repeats)",
    )
    short_start: float | None = setting(
        None,
        parse.below_one,
        "share of the run that trains on a text's sequences cut into quarters "
        "(default: 0.4, unless the run is short or the text repeats)",
    )
    beta1: float | None = setting(None, parse.below_one, "momentum (default: 0.85, or more in a long run)")
    beta2: float | None = setting(
        None, parse.below_one, "decay of the squared gradients (default: 0.95, or more in a long run)"
    )
    clip: float | None = setting(
        None, parse.non_negative, "largest gradient norm; 0 turns it off (default: 0)"
    )
    loss: str | None = setting(
        None,
        OneOfOrOwn(("exact", "sampled")),
        "in training, or NAME(logits, targets); validation is exact (default: sampled where that is faster)",
    )
    batch_size: int | None = setting(
        None, parse.count, "sequences in a step, over all processes (default: by the length)"
    )
    seed: int = setting(0, parse.whole, "seed of the first weights, data order and random draws")


@dataclass(frozen=True)
class RunSettings(Checked):
    out: str | None = setting(None, parse.path, "run folder (default: under runs/, named by experiment)")
    eval_every: int | str | None = setting(
        None, parse.steps_or_epochs, "steps (500) or epochs (0.5ep) between validations (default: by cost)"
    )
    save_every: int | str | None = setting(
        None, parse.steps_or_epochs, "steps or epochs between checkpoints, besides every 9 min"
    )
    log_every: int | str = setting(10, parse.steps_or_epochs, "steps or epochs between logged losses")
    snapshots: int | str | None = setting(
        None, parse.steps_or_log, "keep the weights every N steps, or with log at steps 0, 1, 2, 4..."
    )
    wandb: str | None = setting(None, parse.text, "also log to this Weights & Biases project")
    keep: int = setting(2, parse.count, "checkpoints to keep")


@dataclass(frozen=True)
class Settings:
    data: DataSettings
    model: ModelSettings
    length: LengthSettings
    optimization: OptimizationSettings
    execution: ExecutionSettings
    run: RunSettings
    tuning: TuningSettings | None = None
    # Where these are a run's resolved values: what that run was asked for.
    repeats: "Settings | None" = None

    def __post_init__(self) -> None:
        if self.tuning and self.model.init_from:
            raise UserError("--model and --init-from both name the first weights: give only one.")
        if self.tuning and not self.data.data:
            raise UserError("fine-tuning needs --data: examples in JSON or JSON Lines, or plain text.")
        if self.tuning and self.tuning.lora and self.execution.tensor_parallel > 1:
            raise UserError("--lora can't be combined with --tensor-parallel. Use --fsdp to split the model.")
        if self.base and (self.data.tokenizer or self.data.vocab_size):
            raise UserError(f"{self.base} has its own tokenizer: drop --tokenizer and --vocab-size.")
        if self.base and self.optimization.recipe == "fast":
            raise UserError("--recipe fast is for new weights, and would wreck trained ones. Drop it.")

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Settings from flat names, as the flags have them. With `model`, they are a fine-tune's."""

        def take(group: Any) -> dict[str, Any]:
            return {name: values.pop(name) for name in names_in(group) if name in values}

        groups = {name: group(**take(group)) for name, group in GROUPS.items()}
        tuning = take(TuningSettings)
        if values:
            raise UserError(f"unknown settings: {', '.join(values)}.")
        return cls(**groups, tuning=TuningSettings(**tuning) if tuning else None)

    @property
    def base(self) -> str | None:
        """The trained model that the run starts from."""
        return self.tuning.model if self.tuning else self.model.init_from

    @property
    def entry_point(self) -> str:
        return "llama_small.finetune" if self.tuning else "llama_small.train"

    def flat(self) -> dict[str, Any]:
        groups = filter(None, (getattr(self, name) for name in (*GROUPS, "tuning")))
        return {name: value for group in groups for name, value in dataclasses.asdict(group).items()}

    def without_warmup(self) -> Self:
        """For checks made before the number of steps is known."""
        return dataclasses.replace(self, optimization=dataclasses.replace(self.optimization, warmup="0"))


def names_in(*groups: Any) -> list[str]:
    return [field.name for group in groups for field in dataclasses.fields(group)]


GROUPS: dict[str, Any] = {f.name: f.type for f in dataclasses.fields(Settings) if f.default is not None}
# A setting that has the name of a field of Architecture sets that field.
SHAPE_SETTINGS = [name for name in names_in(ModelSettings) if name in names_in(Architecture)]
# What a trained model has already decided.
FIXED_BY_BASE = (
    *("tokenizer", "vocab_size", "preset", "init_from", "recipe"),
    *(name for name in SHAPE_SETTINGS if name != "seq_len"),
)


def default_values() -> dict[str, Any]:
    """What each setting is when its flag is not given."""
    groups = [group() for group in GROUPS.values()]
    tuning = {field.name: field.default for field in dataclasses.fields(TuningSettings)}
    return tuning | {name: value for group in groups for name, value in vars(group).items()}
