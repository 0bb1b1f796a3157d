"""The settings that only a fine-tune has."""

from dataclasses import dataclass
from typing import NamedTuple

from llama_small.config import fields as parse
from llama_small.config.architecture import PROJECTIONS
from llama_small.config.fields import Checked, OneOf, flag_name, setting
from llama_small.errors import UserError


class Fields(NamedTuple):
    """What the flags say about the fields of records."""

    prompt: str | None = None
    response: str | None = None
    ignored: tuple[str, ...] = ()
    literal_markers: bool = False


@dataclass(frozen=True)
class TuningSettings(Checked):
    model: str | None = setting(None, parse.path, "the run, model folder or Hub model to fine-tune")
    template: str | None = setting(
        None, parse.path, "a Jinja chat template, or JSON with prompt_inputs and prompt_noinputs"
    )
    prompt_field: str | None = setting(None, parse.text, "field with the prompt (default: recognised)")
    response_field: str | None = setting(None, parse.text, "field with the response")
    ignore_fields: tuple[str, ...] = setting(
        (), parse.text, "fields of records or turns to leave out", many=True
    )
    literal_markers: bool = setting(False, parse.switch, "read special tokens in the data as ordinary text")
    loss_on_prompt: bool = setting(False, parse.switch, "score the prompt too")
    add_tokens: tuple[str, ...] = setting((), parse.text, "new tokens, which are never split", many=True)
    max_dropped: float = setting(0.1, parse.share, "share of the examples that may be too long to use")
    lora: bool = setting(False, parse.switch, "train low-rank adapters, not the weights")
    lora_rank: int | None = setting(None, parse.count, "rank of each adapter (default: 16)")
    lora_alpha: float | None = setting(None, parse.positive, "scale, over the rank (default: twice the rank)")
    lora_dropout: float | None = setting(None, parse.below_one, "dropout of an adapter's input (default: 0)")
    lora_targets: tuple[str, ...] = setting(
        (), OneOf((*PROJECTIONS, "mlp", "all")), "matrices to adapt (default: q k v o)", many=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise UserError("fine-tuning needs --model: a run folder, a model folder or a Hub name.")
        if bool(self.prompt_field) != bool(self.response_field):
            raise UserError("--prompt-field and --response-field go together: give both.")
        given = [n for n, value in vars(self).items() if n.startswith("lora_") and value not in (None, ())]
        if given and not self.lora:
            raise UserError(f"{flag_name(given[0])} has no effect without --lora. Add --lora, or drop it.")

    @property
    def fields(self) -> Fields:
        return Fields(self.prompt_field, self.response_field, self.ignore_fields, self.literal_markers)
