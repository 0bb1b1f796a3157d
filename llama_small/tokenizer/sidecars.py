"""What the files beside a tokenizer say about it, applied as transformers 5 applies them."""

from pathlib import Path
from typing import Any

from llama_small import storage
from llama_small.errors import UserError
from llama_small.file_names import CONFIG_FILE, GENERATION_CONFIG, TOKENIZER_CONFIG
from llama_small.tokenizer.interface import SPACE, listed

ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
# For a role that no config names.
USUAL_TOKENS = {
    "bos_token": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]"),
    "eos_token": ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "<EOS>", "[EOS]", "[SEP]"),
    "unk_token": ("<unk>", "[UNK]"),
}
LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast")
MATCHING_OPTIONS = ("single_word", "lstrip", "rstrip")


class Sidecars:
    def __init__(self, folder: Path) -> None:
        config = _optional(folder / TOKENIZER_CONFIG)
        older = _optional(folder / "special_tokens_map.json")
        self.config = older | config if "added_tokens_decoder" in config else config | older
        self.generation_config = _optional(folder / GENERATION_CONFIG)
        stops = self.generation_config.get("eos_token_id")
        if stops is None:
            stops = _optional(folder / CONFIG_FILE).get("eos_token_id")
        self.stops = tuple(listed(stops))
        try:
            self.named_roles = {role: _content(self.config[role]) for role in ROLES if self.config.get(role)}
            self.chat_template = _chat_template(folder, self.config)
            self.added_tokens = self._added_tokens(_optional(folder / "added_tokens.json"))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"the tokenizer's settings in {folder} are not in transformers' format ({error!r}). "
                "Save them again with save_pretrained."
            ) from None

    def _added_tokens(self, older: dict[str, int]) -> list[dict[str, Any]]:
        """As a tokenizer.json lists them."""
        special = self._special_tokens
        if "added_tokens_decoder" in self.config:
            by_id = {int(index): token for index, token in self.config["added_tokens_decoder"].items()}
        else:
            by_id = {i: {"content": t, "special": t in special} for t, i in older.items()}
        return [added_token(index, **by_id[index]) for index in sorted(by_id)]

    @property
    def _special_tokens(self) -> list[str]:
        others = self.config.get("extra_special_tokens") or self.config.get("additional_special_tokens") or []
        others = others.values() if isinstance(others, dict) else others
        return [*self.named_roles.values(), *map(_content, others)]

    def apply(self, definition: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """A tokenizer.json as it is to be used, and the tokens that fill its roles."""
        added = {token["content"]: token for token in definition["added_tokens"]}
        for token in self.added_tokens:
            if token["content"] not in added or "added_tokens_decoder" in self.config:
                added[token["content"]] = token
        vocabulary = definition["model"]["vocab"]
        if isinstance(vocabulary, list):  # Unigram's has scores.
            vocabulary = {token: index for index, (token, _) in enumerate(vocabulary)}

        def mark(tokens: list[str]) -> None:
            for token in tokens:
                if token in vocabulary and token not in added:
                    added[token] = added_token(vocabulary[token], token, special=True)

        mark(self._special_tokens)
        if "eos_token" not in self._roles(added):
            mark([token for usual in USUAL_TOKENS.values() for token in usual])
        definition = definition | {"added_tokens": list(added.values())}
        if self.is_llama_class and definition["model"].get("merges") and SPACE in vocabulary:
            definition |= self._llama_steps()
        return definition, self._roles(added)

    @property
    def is_llama_class(self) -> bool:
        return self.config.get("tokenizer_class") in LLAMA_CLASSES

    def _roles(self, added: dict[str, Any]) -> dict[str, str]:
        roles = {}
        for role in ROLES:
            candidates = [self.named_roles.get(role), *USUAL_TOKENS.get(role, ())]
            if token := next((token for token in candidates if token in added), None):
                roles[role] = token
        return roles

    def _llama_steps(self) -> dict[str, Any]:
        """That class keeps the vocabulary, and has its own way with spaces."""
        decoders: list[dict[str, Any]] = [
            {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        scheme = "never"
        if self.config.get("add_prefix_space") is not False:
            scheme = "always" if self.config.get("legacy") else "first"
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
        decoder = {"type": "Sequence", "decoders": decoders}
        return {"normalizer": None, "pre_tokenizer": spaces, "decoder": decoder}


def added_token(token_id: int, content: str, special: bool = False, **options: Any) -> dict[str, Any]:
    matching = {option: options.get(option, False) for option in MATCHING_OPTIONS}
    normalized = options.get("normalized", not special)
    return {"id": token_id, "content": content, **matching, "normalized": normalized, "special": special}


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text("utf-8-sig")
    template = config.get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def _optional(path: Path) -> dict[str, Any]:
    return storage.read_json(path) if path.is_file() else {}
