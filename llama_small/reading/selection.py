"""Which of the files under some paths are text, and of which split."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from llama_small import file_names
from llama_small.errors import UserError
from llama_small.reading.files import RECORD_KINDS, DataFile, describe
from llama_small.reading.formats import kind_of
from llama_small.reading.listing import Found, list_files
from llama_small.reading.splits import name_splits, parent, with_folders

LeftOut = defaultdict[str, list[DataFile]]  # by reason
HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/|~\$)|~$")
CLUTTER = {
    "environments": r"(.*/)?(site-packages|node_modules|__pycache__|[^/]*\.egg-info)/.*|(.*/)?",
    "logs": r".*\.(log(\.\d+)?|out|err)|(.*/)?wandb/.*",
    "metadata": r"(.*/)?((readme([-_.]\w\w){0,2}|licen[sc]e(-mit|-apache|-bsd)?|copying|notice|citation"
    r"|(sha\d*|md5)sums?|checksums?|metadata)(\.\w+)?|_success|desktop\.ini|requirements\.txt"
    r"|cache-\w{16}.*\.arrow|(dataset_(infos?|dict)|dataset-metadata|config|state|manifest|stats|croissant"
    r"|datapackage|package(-lock)?)\.json)|.*\.(crc|lock|md5|sha256|ipynb)",
    "our own output": rf".*({file_names.CACHE_ENTRY.pattern}.*|(gsm8k|game24)-\d{{8}}-\d{{6}}\.jsonl)",
}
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
    root = os.path.commonprefix(folders).rfind("/") + 1  # noqa: RUF071 (commonpath can't take URLs)
    files = _without_clutter(files, root, left_out)
    return _with_splits(files, root, taken) if has_splits else files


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
        matches = (why for why, pattern in CLUTTER.items() if re.fullmatch(pattern, name[root:].lower()))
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
        if clear := [path for path in paths if splits[path] != "unclear"]:
            path = max(reversed(clear), key=lambda path: splits[path] != "train")
            return found._replace(split=splits[path], split_in=name[:root] + parent(path))
        # The folders above one that was named, such as ~/dev/, mean nothing by themselves.
        if paths and root + len(paths[-1]) >= len(found.folder) and found.file.identity not in taken:
            raise UserError(
                f"{name[:root]}{paths[-1]} may be a split, or text like the rest. Pass --no-splits to read "
                "it like the rest. Otherwise name only the files to read, or give it to --val-data."
            )
        return found

    return [with_split(found) for found in files]


def refuse_unclear_folders(files: list[Found]) -> None:
    """`files` are about to be read together. Naming several of them is a choice, and a folder isn't."""
    choices: defaultdict[tuple[str, str], defaultdict[str, list[DataFile]]]
    choices = defaultdict(lambda: defaultdict(list))
    for file, _, folder, split, split_in in (found for found in files if found.folder):
        kind = kind_of(file)
        choices[folder, "kinds of file"][kind if kind in RECORD_KINDS else "text"].append(file)
        if kind == "source" or file.type.suffix == "txt":  # Markdown goes with either.
            choices[folder, "kinds of text"][kind].append(file)
        if split == "train" and split_in.startswith(folder):
            choices[folder, "configurations"][split_in.removeprefix(folder) or "./"].append(file)
        stem = f"copies of {file.type.stem.rpartition('/')[2]}.{file.type.suffix}"
        choices[parent(file.name), stem][file.type.compression or "plain"].append(file)
    for (folder, what), groups in choices.items():
        if len(groups) > 1:
            raise UserError(
                f"{folder} holds several {what}: {describe(groups)}. Name those to read, with a path or "
                "a quoted glob such as 'FOLDER/**/*.txt' for each."
            )
