"""Writing that survives a kill or a full disk: write aside, sync, then rename into place."""

import errno
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llama_small.errors import UserError

FORMAT_VERSION = 2
PARTIAL_SUFFIX = ".partial"
# Windows can't rename or delete a file that is open or mapped, and virus scanners open every new one.
LOCKS_OPEN_FILES = os.name == "nt"
SECONDS_BETWEEN_TRIES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4)


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder, which then becomes `target`.

    A file replaces an existing one; a folder can't.
    """
    # In a folder of its own, so that a library's temporary files are cleared away with it.
    workplace = _aside(target)
    _delete(workplace)
    workplace.mkdir(parents=True)
    try:
        yield workplace / target.name
        for path in workplace.rglob("*"):
            _sync(path)
        rename(workplace / target.name, target)
        _sync(target.parent)
    finally:
        _delete(workplace)


def remove(target: Path) -> None:
    """Delete without ever leaving half a folder under its own name."""
    _delete(_aside(target))
    rename(target, _aside(target))
    _delete(_aside(target))


def rename(source: Path, target: Path) -> None:
    _patiently(lambda: source.replace(target))


def remove_partial_writes(folder: Path) -> None:
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        _delete(path)


def write_json(target: Path, content: dict[str, Any]) -> None:
    with atomically(target) as path:
        versioned = {"format_version": FORMAT_VERSION, **content}
        path.write_text(json.dumps(versioned, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """The content of a JSON object, without its version."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    if content.pop("format_version", FORMAT_VERSION) not in range(1, FORMAT_VERSION + 1):
        raise NewerFormatError(f"{path} was written by a newer llama_small. Upgrade to open it.")
    return content


def fingerprint(*content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]


class NewerFormatError(UserError):
    """A file that is whole, but that this release must leave alone."""


def _aside(target: Path) -> Path:
    return target.with_name(f".{target.name}{PARTIAL_SUFFIX}")


def _delete(path: Path) -> None:
    if path.is_dir():
        _patiently(lambda: shutil.rmtree(path))
    else:
        _patiently(lambda: path.unlink(missing_ok=True))


def _patiently(action: Callable[[], object]) -> None:
    for seconds in SECONDS_BETWEEN_TRIES if LOCKS_OPEN_FILES else ():
        try:
            action()
            return
        except PermissionError:
            time.sleep(seconds)
    action()


def _sync(path: Path) -> None:
    if os.name != "posix":  # Windows can't sync a folder or a read-only descriptor.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network and shared mounts can't sync.
            raise
    finally:
        os.close(descriptor)
