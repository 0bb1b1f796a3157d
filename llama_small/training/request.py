"""What a command asks for, as far as that is known before any data is read."""

from dataclasses import dataclass
from typing import Self

from llama_small.config.architecture import PRESET_VOCAB_SIZES, Architecture
from llama_small.config.own_code import OWN_CODE_SETTINGS, OwnCode, is_own_code
from llama_small.config.plan import Plan, continued_architecture, make_architecture
from llama_small.config.settings import Settings
from llama_small.data.dataset import Dataset
from llama_small.data.opening import open_dataset
from llama_small.data.text.survey import Budget
from llama_small.model_io.stored_model import StoredModel
from llama_small.tokenizer.interface import Tokenizer
from llama_small.tokenizer.loading import load_tokenizer
from llama_small.training.extension import ExtendedRun
from llama_small.training.planning import ENDLESS_CORPUS, make_plan, token_budget


@dataclass(frozen=True)
class Request:
    settings: Settings
    own_code: dict[str, OwnCode]  # by setting
    base: StoredModel | None
    extended: ExtendedRun | None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        values = settings.flat()
        own_code = {name: OwnCode(values[name]) for name in OWN_CODE_SETTINGS if is_own_code(values[name])}
        base = StoredModel(settings.base, own_code.get("variant")) if settings.base else None
        extended = ExtendedRun(settings.length.extend) if settings.length.extend else None
        return cls(settings, own_code, base, extended)

    def provisional_plan(self) -> Plan:
        """The plan for an endless corpus. Making it checks the flags against each other."""
        settings = self.settings
        if settings.tuning:  # The examples' lengths decide the number of steps.
            settings = settings.without_warmup()
        return make_plan(settings, self._provisional_architecture(), ENDLESS_CORPUS)

    def open_data(self, tokenizer: Tokenizer | None = None) -> Dataset:
        """`tokenizer` takes the place of the one that the settings give."""
        if self.extended:
            tokenizer = tokenizer or load_tokenizer(self.extended.checkpoint)
        if self.base:
            tokenizer = tokenizer or self.base.tokenizer
        plan = make_plan(self.settings.without_warmup(), self._provisional_architecture(), ENDLESS_CORPUS)
        tokens = token_budget(self.settings, plan)
        surveyed_for = self.extended.first_token_budget() if self.extended else tokens
        return open_dataset(self.settings, tokenizer, Budget(tokens, surveyed_for))

    def _provisional_architecture(self) -> Architecture:
        if self.base:
            return continued_architecture(self.settings.model, self.base.architecture)
        model = self.settings.model
        return make_architecture(model, self.settings.data.vocab_size or PRESET_VOCAB_SIZES[model.preset])
