"""The files under a path, folder, glob or URL."""

import glob
import hashlib
import os
import re
import stat
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from llama_small.errors import UserError
from llama_small.locations import is_url, without_secrets
from llama_small.reading.files import DataFile

LOCAL = LocalFileSystem()
REMOTE_STAMP_KEYS = (
    "mtime",
    "ETag",
    "etag",
    "LastModified",
    "Last-Modified",
    "blob_id",
    "updated",
    "created",
)
NOT_LIBRARY = re.compile(r"(^|/)(tests?|idle_test|(site|dist)-packages|config-[^/]*)/|_sysconfig")


@dataclass(frozen=True)
class Listing:
    files: dict[str, DataFile]  # by path below the folder, or below the glob's fixed part
    named_outright: bool = False
    pattern: str = ""


def list_files(location: str) -> Listing:
    try:
        listing = _list_remote(location) if is_url(location) else _list_local(location)
    except ImportError as error:
        raise UserError(
            f'{without_secrets(location)}: {error}. Run `pip install ".[remote]"` in the checkout.'
        ) from None
    except FileNotFoundError as error:
        if error.filename and not is_url(location):
            raise UserError(f"{error.filename} is a link to nothing. Fetch its file, or delete it.") from None
        listing = Listing({})
    except Exception as error:  # Each of fsspec's back ends has errors of its own.
        cause = str(error).replace(location, without_secrets(location))
        raise UserError(f"can't list {without_secrets(location)}: {cause}.") from None
    if not listing.files:
        raise UserError(f"no files at {without_secrets(location)}.")
    return listing


def standard_library() -> list[DataFile]:
    """The built-in corpus: the source of the running Python's library."""
    root = sysconfig.get_path("stdlib")
    paths = dict(_walk(root, "", set(), skipped=NOT_LIBRARY))
    files = [file for name, file in sorted(paths.items()) if name.endswith(".py")]
    if not files:
        raise UserError(f"this Python has no library source in {root} to train on. Pass --data.")
    return files


def _list_local(location: str) -> Listing:
    path = os.path.abspath(os.path.expanduser(location))
    if os.path.isdir(path):
        return Listing(dict(sorted(_walk(path, "", set()), key=itemgetter(0))))
    if os.path.exists(path):
        if not os.path.isfile(path):
            raise OSError("a pipe or device can't be read twice; save it to a file")
        return Listing({os.path.basename(path): _local_file(path, os.stat(path))}, named_outright=True)
    root, pattern = _split_glob(os.path.expanduser(location).replace(os.sep, "/"))
    files: dict[str, DataFile] = {}
    for name in glob.glob(pattern, root_dir=root or None, recursive=True):
        match = os.path.abspath(os.path.join(root, name))
        if os.path.isdir(match):
            files.update(_walk(match, name.rstrip("/") + "/", set()))
        else:
            files[name] = _local_file(match, os.stat(match))
    return Listing(dict(sorted(files.items())), pattern=pattern)


def _walk(
    folder: str, prefix: str, parents: set[str], skipped: re.Pattern[str] | None = None
) -> Iterator[tuple[str, DataFile]]:
    """Unlike fsspec's walk, this follows links, as a Hub cache needs, and stays out of .git."""
    # Inode numbers can't tell a cycle: Windows gives none here, and mounts repeat them.
    if (real := os.path.realpath(folder)) in parents:
        return
    for entry in os.scandir(folder):
        name = prefix + entry.name
        if skipped and skipped.search(name + "/"):
            continue
        is_hidden = entry.name[0] == "."
        status = entry.stat(follow_symlinks=not is_hidden)
        if is_hidden or stat.S_ISREG(status.st_mode):
            yield name, _local_file(entry.path, status)
        elif stat.S_ISDIR(status.st_mode):
            yield from _walk(entry.path, name + "/", parents | {real}, skipped)


def _local_file(path: str, status: os.stat_result) -> DataFile:
    # The change time too, because copying and unpacking can keep the modification time.
    stamp = f"{status.st_mtime_ns} {status.st_ctime_ns}"
    identity = (status.st_dev, status.st_ino) if status.st_ino else path
    return DataFile(LOCAL, path, status.st_size, stamp, identity)


def _list_remote(url: str) -> Listing:
    filesystem, path = fsspec.core.url_to_fs(url)

    def remote_file(info: dict[str, Any]) -> DataFile:
        stamp = " ".join(str(info[key]) for key in REMOTE_STAMP_KEYS if key in info)
        if not stamp:  # Only the content can tell whether this server's file has changed.
            with filesystem.open(info["name"], block_size=0) as file:
                hashed = hashlib.sha256()
                while block := file.read(1 << 20):
                    hashed.update(block)
            stamp = hashed.hexdigest()
        return DataFile(filesystem, info["name"], info["size"] or 0, stamp, identity=info["name"])

    root, pattern = _split_glob(path) if "*" in without_secrets(path) else (path.rstrip("/") + "/", "")
    if pattern:
        found = filesystem.glob(path, detail=True)
    elif (info := filesystem.info(path))["type"] == "file" and not path.endswith("/"):
        return Listing({path: remote_file(info)}, named_outright=True)
    else:
        found = filesystem.find(path, detail=True)
    files = {
        # A web server's index gives no sizes.
        name.removeprefix(root): remote_file(info if info["size"] else filesystem.info(name))
        for name, info in sorted(found.items())
        if info["type"] == "file"
    }
    return Listing(files, pattern=pattern)


def _split_glob(location: str) -> tuple[str, str]:
    """data/*/train-* -> data/, */train-*"""
    fixed = re.split(r"[*?\[]", location, maxsplit=1)[0]
    cut = fixed.rfind("/") + 1
    return location[:cut], location[cut:]
