"""Every setting of a training run, declared once. Flags and config.json derive from these classes.

None means that the value is derived: see `plan.py`.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from llama_small.config import fields as parse
from llama_small.config.architecture import PRESETS
from llama_small.config.fields import Checked, OneOf, flag_name, setting
from llama_small.config.schedules import SCHEDULERS
from llama_small.errors import UserError

LENGTH_SETTINGS = ("epochs", "max_steps", "max_tokens")


@dataclass(frozen=True)
class DataSettings(Checked):
    data: tuple[str, ...] = setting(
        (), parse.path, "files, folders, globs or URLs (default: Python's standard library)", many=True
    )
    val_data: tuple[str, ...] = setting(
        (), parse.path, "validation text (default: a split beside the data, or held out)", many=True
    )
    weights: tuple[float, ...] = setting(
        (), parse.positive, "share of the tokens for each --data path (default: its size)", many=True
    )
    text_field: str | None = setting(
        None, str, "field or column with the text (default: text, content, or the only one)"
    )
    split_on: str = setting(
        "endoftext", OneOf(("endoftext", "lines", "blank-lines")), "what ends a text file's documents"
    )
    csv_quotes: bool | None = setting(
        None, parse.switch, "whether quotes enclose CSV and TSV cells (default: yes)"
    )
    encoding: str = setting("utf-8", parse.text_encoding, "encoding of the files")
    skip_bad_records: bool = setting(False, parse.switch, "count unreadable records and go on")
    dedup: bool = setting(False, parse.switch, "drop exact duplicates of a document")
    tokenizer: str | None = setting(
        None, parse.path, "a SentencePiece model (default: one trained on the data)"
    )
    vocab_size: int | None = setting(None, parse.vocabulary, "pieces of a trained tokenizer (default: 4096)")
    chunk_size: int = setting(20_000, parse.count, "documents read and tokenized at a time")
    max_documents: int | None = setting(None, parse.count, "use only the first documents")
    val_documents: int = setting(10_000, parse.count, "validate on at most this many documents")
    val_bytes: int | str = setting("512KiB", parse.bytes_or_all, "most text to validate on, or all")
    cache_dir: str | None = setting(None, parse.path, "token cache (default: the user's cache folder)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights and len(self.weights) != len(self.data):
            raise UserError(
                f"--weights has {len(self.weights)} values for {len(self.data)} --data paths. "
                "Give one for each, and quote globs so that the shell leaves them whole."
            )
        if self.tokenizer and self.vocab_size:
            raise UserError("--tokenizer fixes the vocabulary: drop it or --vocab-size.")


@dataclass(frozen=True)
class ModelSettings(Checked):
    preset: str = setting("tiny", OneOf(tuple(PRESETS)), "model size; the flags below adjust it")
    dim: int | None = setting(None, parse.count, "width")
    layers: int | None = setting(None, parse.count, "number of blocks")
    heads: int | None = setting(None, parse.count, "query heads")
    kv_heads: int | None = setting(None, parse.count, "key and value heads")
    hidden_dim: int | None = setting(None, parse.count, "width inside the MLP")
    seq_len: int | None = setting(None, parse.count, "tokens in a row, and the model's context")
    tie_embeddings: bool = setting(False, parse.switch, "use the embedding as the head")
    dropout: float = setting(0.0, parse.below_one, "dropout after attention and the MLP")


@dataclass(frozen=True)
class LengthSettings(Checked):
    epochs: float | None = setting(
        None, parse.positive, "passes over the corpus (default: 1, or several on a small one)"
    )
    max_steps: int | None = setting(None, parse.count, "train for this many steps")
    max_tokens: int | None = setting(None, parse.count, "train on this many tokens, such as 1e9")

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [flag_name(name) for name in LENGTH_SETTINGS if getattr(self, name)]
        if len(given) > 1:
            raise UserError(f"{' and '.join(given)} each set the run's length: give only one.")


@dataclass(frozen=True)
class OptimizationSettings(Checked):
    recipe: str = setting(
        "fast", OneOf(("fast", "llama")), "first weights, optimizer, and defaults of the flags below"
    )
    scheduler: str | None = setting(None, OneOf(tuple(SCHEDULERS)), "shape of the learning rate")
    warmup: str | None = setting(None, parse.steps_or_percent, "steps (2000) or a share of the run (5%)")
    lr: float | None = setting(None, parse.positive, "peak learning rate, on AdamW's scale")
    min_lr_ratio: float = setting(0.0, parse.share, "last rate as a share of the peak")
    decay_fraction: float | None = setting(None, parse.share, "share of a wsd run spent decaying")
    weight_decay: float | None = setting(None, parse.non_negative, "decoupled weight decay")
    beta1: float | None = setting(None, parse.below_one, "momentum")
    beta2: float | None = setting(None, parse.below_one, "decay of the squared gradients")
    clip: float | None = setting(None, parse.non_negative, "largest gradient norm; 0 turns it off")
    loss: str | None = setting(
        None, OneOf(("exact", "sampled")), "softmax in training; validation is always exact"
    )
    batch_size: int | None = setting(None, parse.count, "rows in a step, over all processes")
    seed: int = setting(0, parse.whole, "seed of the first weights, data order and random draws")


@dataclass(frozen=True)
class ExecutionSettings(Checked):
    """Speed, memory and rounding; never the experiment."""

    micro_batch_size: int | None = setting(None, parse.count, "most rows in a pass (default: what fits)")
    device: str = setting("auto", OneOf(("auto", "cpu", "cuda", "mps")), "auto is CUDA, else the CPU")
    precision: str = setting("auto", OneOf(("auto", "fp32", "bf16")), "auto is bf16 where it is native")
    compile: bool = setting(True, parse.switch, "use torch.compile where a compiler exists")
    recompute: bool = setting(False, parse.switch, "recompute activations to save memory")
    tensor_parallel: int = setting(1, parse.count, "processes that share each layer")
    fsdp: bool = setting(False, parse.switch, "shard weights and optimizer over the processes")


@dataclass(frozen=True)
class RunSettings(Checked):
    out: str | None = setting(None, parse.path, "run folder (default: under runs/, named by experiment)")
    eval_every: int | None = setting(
        None, parse.count, "steps between validations (default: at most a tenth of the time)"
    )
    save_every: int | None = setting(None, parse.count, "steps between checkpoints, besides every 10 min")
    log_every: int = setting(10, parse.count, "steps between logged losses")
    keep: int = setting(2, parse.count, "checkpoints to keep")


@dataclass(frozen=True)
class Settings:
    data: DataSettings
    model: ModelSettings
    length: LengthSettings
    optimization: OptimizationSettings
    execution: ExecutionSettings
    run: RunSettings

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Settings from flat names, as the flags have them."""
        groups = {
            name: group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group) if f.name in values})
            for name, group in GROUPS.items()
        }
        if values:
            raise UserError(f"unknown settings: {', '.join(values)}.")
        return cls(**groups)

    def flat(self) -> dict[str, Any]:
        return {name: value for group in dataclasses.asdict(self).values() for name, value in group.items()}


GROUPS: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Settings)}
