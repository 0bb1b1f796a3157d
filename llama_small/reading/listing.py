"""The files under a path, folder, glob or URL."""

import glob
import hashlib
import os
import re
import stat
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import fsspec

from llama_small.errors import UserError
from llama_small.locations import is_url, without_secrets
from llama_small.reading.files import DataFile
from llama_small.reading.transfer.filesystems import LOCAL, errors_named
from llama_small.reading.transfer.web import WebFile, links_below

STAMP_KEYS = ("mtime", "ETag", "etag", "LastModified", "blob_id", "updated", "created")
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
NOT_LIBRARY = re.compile(r"/(tests?|idle_test|(site|dist)-packages|config-[^/]*|_sysconfig[^/]*)$")


class Found(NamedTuple):
    """A file, or a hidden folder or an environment as a whole, whose name then ends with a slash."""

    file: DataFile
    location: str  # as the user gave it; "" for the built-in corpus
    folder: str  # the one that was named or matched, with its slash; "" if the file itself was
    split: str = ""
    split_in: str = ""  # the folder in which the split has its name


def list_files(location: str) -> list[Found]:
    """A glob stands for its matches, as if the shell had expanded it."""
    lister = _on_web if re.match("https?://", location, re.IGNORECASE) else _on_filesystem
    with errors_named(location, "list"):
        files = list(lister(location) if is_url(location) else _on_disk(location))
    if not files:
        raise UserError(f"no files at {without_secrets(location)}.")
    return [Found(file, location, folder) for file, folder in files]


def standard_library() -> list[Found]:
    """The built-in corpus: the source of the running Python's library."""
    root = sysconfig.get_path("stdlib")
    files = [file for file in _walk(_absolute(root), set(), NOT_LIBRARY) if file.path.endswith(".py")]
    if not files:
        raise UserError(f"this Python has no library source in {root} to train on. Pass --data.")
    return [Found(file, "", "") for file in sorted(files, key=lambda file: file.path)]


def _on_disk(location: str) -> Iterator[tuple[DataFile, str]]:
    for match in map(_absolute, _matches(os.path.expanduser(location))):
        if os.path.isdir(match):
            folder = match.rstrip("/") + "/"
            yield from ((file, folder) for file in _walk(match, set()))
        elif os.path.isfile(match) or not os.path.exists(match):
            yield _local_file(match), ""
        else:
            raise OSError("a pipe or device can't be read twice; save it to a file")


def _matches(pattern: str) -> list[str]:
    if os.path.lexists(pattern):
        return [pattern]
    # Brackets in a folder that exists are its name.
    root = os.path.dirname(pattern)
    while not os.path.isdir(root) and root != os.path.dirname(root):
        root = os.path.dirname(root)
    return glob.glob(glob.escape(root) + pattern.removeprefix(root), recursive=True)


def _absolute(path: str) -> str:
    return os.path.abspath(path).replace(os.sep, "/")


def _walk(folder: str, parents: set[str], skipped: re.Pattern[str] | None = None) -> Iterator[DataFile]:
    """Unlike fsspec's walk, this follows links, as a Hub cache needs, and stays out of .git."""
    # Inode numbers can't tell a cycle: Windows gives none here, and mounts repeat them.
    if (real := os.path.realpath(folder)) in parents:
        return
    if any(os.path.exists(f"{folder}/{mark}") for mark in ENVIRONMENT_MARKS):
        yield _whole_folder(folder)
        return
    for entry in os.scandir(folder):
        path = f"{folder.rstrip('/')}/{entry.name}"
        if skipped and skipped.search(path):
            continue
        if entry.is_dir() and entry.name.startswith("."):
            yield _whole_folder(path)
        elif entry.is_dir():
            yield from _walk(path, parents | {real}, skipped)
        elif entry.is_file() or not os.path.exists(path):
            yield _local_file(path)


def _local_file(path: str) -> DataFile:
    try:
        status = os.stat(path)
    except FileNotFoundError:  # A link to nothing, which matters only if it is chosen.
        return DataFile(LOCAL, path, 0, "", path)
    # The change time too, because copying and unpacking can keep the modification time.
    stamp = f"{status.st_mtime_ns} {status.st_ctime_ns}"
    identity = (status.st_dev, status.st_ino) if status.st_ino else path
    return DataFile(LOCAL, path, status.st_size, stamp, identity)


def _whole_folder(folder: str) -> DataFile:
    size = 0
    for inner, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                status = os.lstat(os.path.join(inner, name))
                size += status.st_size if stat.S_ISREG(status.st_mode) else 0
    return DataFile(LOCAL, folder + "/", size, "", folder)


def _on_web(url: str) -> Iterator[tuple[DataFile, str]]:
    for link, folder in links_below(url):
        remote = WebFile.at(link)
        yield DataFile(remote, link, remote.size, remote.stamp, identity=link), without_secrets(folder)


def _on_filesystem(url: str) -> Iterator[tuple[DataFile, str]]:
    filesystem, path = fsspec.core.url_to_fs(url)

    def as_file(info: dict[str, Any]) -> DataFile:
        stamp = " ".join(str(info[key]) for key in STAMP_KEYS if key in info)
        if not stamp:  # Only the content can tell whether this file has changed.
            with filesystem.open(info["name"]) as file:
                stamp = hashlib.file_digest(file, "sha256").hexdigest()
        return DataFile(filesystem, info["name"], info["size"] or 0, stamp, identity=info["name"])

    matches = filesystem.glob(path, detail=True) if "*" in path else {path: filesystem.info(path)}
    for name, info in matches.items():
        if info["type"] == "file":
            yield as_file(info), ""
        else:
            for inner in filesystem.find(name, detail=True).values():
                yield as_file(inner), name.rstrip("/") + "/"
