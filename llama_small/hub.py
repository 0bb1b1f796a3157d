"""From what a user calls a model or a tokenizer to a folder on this machine."""

from collections.abc import Callable, Sequence
from pathlib import Path, PurePath

from llama_small import storage
from llama_small.config.model_config import architecture_of
from llama_small.console import say
from llama_small.errors import UserError
from llama_small.file_names import (
    ADAPTER_FILE,
    BEST,
    CONFIG_FILE,
    FINAL,
    GENERATION_CONFIG,
    SENTENCE_PIECE_FILE,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    WEIGHTS_FILE,
    WEIGHTS_INDEX,
    checkpoints_of,
)
from llama_small.locations import is_hub_name

TOKENIZER_FILES = (
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    SENTENCE_PIECE_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    GENERATION_CONFIG,
)
WHAT_TO_GIVE = "Give a run folder that has saved one, a model folder, or a Hub name (owner/model)."


def model_folder(name: str) -> Path:
    """A model folder or checkpoint, a run's or a study's best model, or a downloaded one."""
    if is_hub_name(name):
        return _cached(name, _has_model) or _download_model(name)
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(f"no model in {name}: no such folder exists. {WHAT_TO_GIVE}")
    for folder in _candidates(path):
        if any((folder / file).is_file() for file in (WEIGHTS_FILE, WEIGHTS_INDEX, ADAPTER_FILE)):
            return folder
    if any(file.suffix in (".bin", ".pth", ".pt") for file in [path, *path.glob("*")]):
        raise _no_safetensors(name)
    raise UserError(f"no model in {name}. {WHAT_TO_GIVE}")


def tokenizer_path(name: str) -> Path:
    """A tokenizer's file, or a folder that holds its files."""
    if is_hub_name(name):
        return _cached(name, _has_tokenizer) or _download(name, TOKENIZER_FILES)
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(
            f"no tokenizer at {name}: no such file or folder exists. Give one, or chars, bytes or a Hub name."
        )
    return next(filter(_has_tokenizer, _candidates(path)), path)


def weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS_FILE).is_file() or not (folder / WEIGHTS_INDEX).is_file():
        return [WEIGHTS_FILE]
    names = sorted(
        {str(name) for name in storage.read_json(folder / WEIGHTS_INDEX).get("weight_map", {}).values()}
    )
    if not all(PurePath(name).name == name and name.endswith(".safetensors") for name in names):
        raise UserError(f"{folder / WEIGHTS_INDEX} names files that are not safetensors in its own folder.")
    return names


def _candidates(path: Path) -> list[Path]:
    return [path, path / BEST, path / FINAL, *checkpoints_of(path)]


def _download_model(name: str) -> Path:
    say(f"No folder {name} exists here, so it is fetched from the Hub")
    folder = _download(name, [CONFIG_FILE])
    if not (folder / CONFIG_FILE).is_file():
        raise UserError(f"{name} has no config.json, so it is not a model in transformers' format.")
    architecture_of(storage.read_json(folder / CONFIG_FILE), name)  # Refuse it before fetching gigabytes.
    # The weights come last, so that a download which has them is whole.
    folder = _download(name, [*TOKENIZER_FILES, WEIGHTS_INDEX])
    folder = _download(name, weight_files(folder))
    if not _has_weights(folder):
        raise _no_safetensors(name)
    return folder


def _cached(name: str, is_whole: Callable[[Path], bool]) -> Path | None:
    """What was fetched before is used as it is, so that a run's base never moves."""
    from huggingface_hub import try_to_load_from_cache  # Slow to import.

    repository, _, revision = name.partition("@")
    found = try_to_load_from_cache(repository, TOKENIZER_CONFIG, revision=revision or None)
    return Path(found).parent if isinstance(found, str) and is_whole(Path(found).parent) else None


def _download(name: str, files: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(files)))
    except Exception as error:  # The client, and the HTTP library under it, have errors of their own.
        raise UserError(
            f"{name}: no such folder exists here, and the Hub didn't give it: {_why_not(error)}"
        ) from None


def _why_not(error: Exception) -> str:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return "it is gated. Ask for access on its page, and log in with `hf auth login`."
        case errors.RevisionNotFoundError():
            return "it has no such revision. Check what follows the @."
        case errors.RepositoryNotFoundError():
            return "it has no model of that name. Check the spelling; a private one needs `hf auth login`."
    reason = " ".join(str(error).split()).rstrip(".")
    return f"{reason}. Check the spelling and the network."


def _has_model(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file() and _has_weights(folder) and _has_tokenizer(folder)


def _has_weights(folder: Path) -> bool:
    return all((folder / file).is_file() for file in weight_files(folder))


def _has_tokenizer(folder: Path) -> bool:
    return (folder / TOKENIZER_JSON).is_file() or (folder / SENTENCE_PIECE_FILE).is_file()


def _no_safetensors(name: str) -> UserError:
    return UserError(
        f"{name} has no safetensors weights. Pickled ones can run code and are never loaded: "
        "convert them with transformers' save_pretrained."
    )
