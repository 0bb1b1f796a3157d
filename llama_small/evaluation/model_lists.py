"""From the names that `evaluate` is given to its models, all of which are opened before any is scored."""

from pathlib import Path
from typing import Any, NamedTuple

from llama_small.config.own_code import OwnCode
from llama_small.errors import UserError
from llama_small.file_names import SNAPSHOTS, snapshots_of, step_of
from llama_small.model_io.stored_model import StoredModel


class Listed(NamedTuple):
    stored: StoredModel
    naming: dict[str, Any]  # "model", and a snapshot's "step"


def list_models(names: list[str], snapshots: bool, variant: OwnCode | None) -> list[Listed]:
    if not names:
        raise UserError("no model was named.")
    listed = []
    for name in names:
        if snapshots or is_snapshots_folder(name):
            listed += _snapshots(name, variant)
        else:
            listed.append(Listed(StoredModel(name, variant), {"model": name}))
    if not any(stored.has_variant for stored, _ in listed):
        return listed
    # A plain model beside a variant's is its baseline, and must stay plain.
    return [
        one if one.stored.has_variant else one._replace(stored=StoredModel(one.stored.name)) for one in listed
    ]


def is_snapshots_folder(name: str) -> bool:
    path = Path(name).expanduser().resolve()
    return path.name == SNAPSHOTS and bool(snapshots_of(path.parent))


def _snapshots(name: str, variant: OwnCode | None) -> list[Listed]:
    path = Path(name).expanduser()
    folders = snapshots_of(path.resolve().parent if is_snapshots_folder(name) else path)
    if not folders:
        raise UserError(f"{name} has no snapshots. A run keeps them if it is trained with --snapshots.")
    return [
        Listed(StoredModel(str(folder), variant), {"model": name, "step": step_of(folder)})
        for folder in folders
    ]
