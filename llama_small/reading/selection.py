"""Which of the files under some paths are text, and of which split."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import PurePath

from llama_small import file_names
from llama_small.errors import UserError
from llama_small.reading.files import RECORD_KINDS, DataFile, describe
from llama_small.reading.formats import kind_of
from llama_small.reading.listing import Found, list_files
from llama_small.reading.splits import mentions_held_out, name_splits, parent, shared_folder, with_folders

LeftOut = defaultdict[str, list[DataFile]]  # by reason
HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/|~\$)|~$")
FOLDERS = "(.*/)?"
# By reason, the paths that are nobody's corpus. They match in any letter case, unless marked (?-i:...).
CLUTTER = {
    "environments": [
        FOLDERS + r"(site-packages|node_modules|__pycache__|[^/]*\.egg-info)/.*",
        FOLDERS,  # The listing gives a virtual environment as a whole.
    ],
    "logs": [r".*\.(log(\.\d+)?|out|err)", FOLDERS + "wandb/.*"],
    "notebooks": [r".*\.ipynb"],
    "metadata": [
        FOLDERS + r"(readme([-_.]\w\w){0,2}|licen[sc]e(-mit|-apache|-bsd)?|dataset_card)(\.\w+)?",
        FOLDERS + r"(?-i:COPYING|NOTICE|CITATION|DATASHEET|METADATA)(\.\w+)?",  # Notice.txt is a title.
        FOLDERS + r"((sha\d*|md5)sums?|checksums?)(\.\w+)?",
        FOLDERS + r"(_success|desktop\.ini|requirements\.txt|cache-\w{16}.*\.arrow)",
        FOLDERS + r"metadata\.(jsonl?|[ct]sv|parquet|ya?ml|xml)",
        FOLDERS + r"(dataset_(infos?|dict)|dataset-metadata|croissant|datapackage)\.json",
        FOLDERS + r"(config|state|manifest|stats|package(-lock)?)\.json",
        r".*\.(crc|lock|md5|sha256|cff)",
    ],
    "our own output": [rf".*{file_names.CACHE_ENTRY.pattern}.*", r".*(gsm8k|game24)-\d{8}-\d{6}\.jsonl"],
}
CLUTTER_PATTERNS = {why: re.compile("|".join(paths), re.IGNORECASE) for why, paths in CLUTTER.items()}
PROJECT_FILES = (
    "__init__.py setup.py pyproject.toml package.json Cargo.toml go.mod pom.xml CMakeLists.txt Makefile"
)
# A file that tells one of our folders, and the file that is beside it there.
OUR_FOLDERS = {
    file_names.LOCK_FILE: file_names.LOCK_FILE,
    file_names.METRICS_FILE: file_names.CONFIG_FILE,
    file_names.WEIGHTS_FILE: file_names.CONFIG_FILE,
    file_names.REPORT_PAGE: file_names.RESULTS_JSON,
}


def select(
    locations: Sequence[str], has_splits: bool, left_out: LeftOut, taken: Collection[object] = ()
) -> list[Found]:
    """The text files in the order of their names, each with its split. Those `taken` raise no doubt."""
    listed = {found.file.path: found for location in locations for found in list_files(location)}
    files = [listed[path] for path in sorted(listed)]
    if len(files) == 1 and not files[0].folder:
        return files
    folders = [found.folder or parent(found.file.name) for found in files]
    root = len(shared_folder(folders))
    files = _without_clutter(files, root, left_out)
    if has_splits:
        files = _without_scripts(_with_splits(files, root, taken), left_out)
    return files


def _without_clutter(files: list[Found], root: int, left_out: LeftOut) -> list[Found]:
    names = {found.file.name for found in files}
    marks = (name.rpartition("/") for name in names)
    ours = tuple(f"{at}/" for at, _, mark in marks if f"{at}/{OUR_FOLDERS.get(mark, '/')}" in names)

    def reason(found: Found) -> str:
        name = found.file.name
        if found.folder and HIDDEN.search(name.removeprefix(found.folder)):
            return "hidden"
        if name.startswith(ours):
            return "our own output"
        matches = (why for why, pattern in CLUTTER_PATTERNS.items() if pattern.fullmatch(name[root:]))
        return next(matches, "") or ("binary" if kind_of(found.file) == "binary" else "")

    reasons = [reason(found) for found in files]
    wanted = "" if "" in reasons else "logs"  # With nothing else there, logs are the corpus.
    for found, why in zip(files, reasons, strict=True):
        if why != wanted:
            left_out[why].append(found.file)
    return [found for found, why in zip(files, reasons, strict=True) if why == wanted]


def _with_splits(files: list[Found], root: int, taken: Collection[object]) -> list[Found]:
    splits = name_splits({path for found in files for path in with_folders(found.file.name[root:])})
    with_train = {parent(path) for path in splits if splits[path] == "train" and path.endswith("/")}

    def with_split(found: Found) -> Found:
        name = found.file.name
        paths = [path for path in with_folders(name[root:]) if path in splits]
        if found.file.type.kind == "source":  # train.py and test/ are a program's, unless a train/ is there.
            paths = [path for path in paths if path.endswith("/") and parent(path) in with_train]
            paths = [path for path in paths if splits[path] != "unclear" or mentions_held_out(path)]
        if clear := [path for path in paths if splits[path] != "unclear"]:
            path = next((path for path in clear if splits[path] != "train"), clear[0])
            return found._replace(split=splits[path], split_in=name[:root] + parent(path))
        # The folders above one that was named, such as ~/dev/, mean nothing by themselves.
        if paths and root + len(paths[-1]) >= len(found.folder) and found.file.identity not in taken:
            raise UserError(
                f"{name[:root]}{paths[-1]} may be a split, or text like the rest. Pass --no-splits to read "
                "it like the rest. Otherwise name only the files to read, or give it to --val-data."
            )
        return found

    return [with_split(found) for found in files]


def _without_scripts(files: list[Found], left_out: LeftOut) -> list[Found]:
    """Source code beside a train split of something else is what made that split."""
    training = [found for found in files if found.split == "train" and found.file.type.suffix != "md"]
    data_sets = {found.split_in for found in training}
    data_sets -= {found.split_in for found in training if found.file.type.kind == "source"}
    kept = []
    for found in files:
        if found.file.type.kind == "source" and not found.split and parent(found.file.name) in data_sets:
            left_out["scripts"].append(found.file)
        else:
            kept.append(found)
    return kept


def of_one_kind(files: list[Found], left_out: LeftOut) -> list[Found]:
    """Of `files` that are to be read together. Naming several of them is a choice, and a folder isn't."""
    folders = defaultdict(list)
    for found in files:
        if found.folder:
            folders[found.folder].append(found)
    project_data = []
    for folder, found_inside in folders.items():
        inside = [found.file for found in found_inside]
        if _is_source_tree(folder, inside):
            project_data += [file for file in inside if kind_of(file) in RECORD_KINDS]
        else:
            _refuse_several_kinds(folder, inside)
            _refuse_configurations(folder, found_inside)
        _refuse_copies(inside)
    left_out["a source tree's data files"] += project_data
    paths = {file.path for file in project_data}
    return [found for found in files if found.file.path not in paths]


def _is_source_tree(folder: str, files: list[DataFile]) -> bool:
    """A project that holds more than a little data may be there for the sake of that data."""
    code = sum(file.size for file in files if file.type.kind == "source")
    data = sum(file.size for file in files if file.type.kind in RECORD_KINDS or file.type.suffix == "txt")
    return data < code / 10 and any(os.path.exists(folder + name) for name in PROJECT_FILES.split())


def _refuse_several_kinds(folder: str, files: list[DataFile]) -> None:
    kinds: dict[str, list[DataFile]] = defaultdict(list)
    for file in files:
        kinds[kind_of(file)].append(file)
    # Markdown and the like go with source code.
    has_prose = any(file.type.suffix == "txt" for file in kinds.get("text", []))
    if len(kinds) > 1 and (has_prose or any(kind in RECORD_KINDS for kind in kinds)):
        endings = dict.fromkeys(PurePath(group[0].name).suffix for group in kinds.values())
        globs = " ".join(f"'{folder}**/*{ending}'" for ending in endings if ending)
        raise UserError(
            f"{folder} holds several kinds of file: {describe(kinds)}. Name those to read, with paths or "
            f"with one or more globs such as {globs}."
        )


def _refuse_configurations(folder: str, files: list[Found]) -> None:
    configurations = defaultdict(list)
    for found in files:
        if found.split == "train" and found.split_in.startswith(folder):
            configurations[found.split_in.removeprefix(folder) or "./"].append(found.file)
    if len(configurations) > 1:
        raise UserError(
            f"{folder} holds several configurations: {describe(configurations)}. Name one or more of them."
        )


def _refuse_copies(files: list[DataFile]) -> None:
    first: dict[tuple[str, str], DataFile] = {}
    for file in files:
        other = first.setdefault((file.type.stem, file.type.suffix), file)
        if other.type.compression != file.type.compression:
            name = PurePath(other.name).name
            raise UserError(
                f"{parent(file.name)} holds several copies of {name}: {PurePath(file.name).name} is one. "
                "Name the files to read, or move one copy away."
            )
