"""Files and folders on a web server."""

import gzip
import hashlib
import html
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from http.client import HTTPResponse, IncompleteRead
from typing import IO, Any, cast
from urllib.parse import unquote, urljoin

from llama_small.errors import UserError
from llama_small.locations import LOGIN, without_secrets
from llama_small.reading.transfer.retries import escaped, get, patiently

BLOCK_BYTES = 1 << 16
VERSION_HEADERS = ("ETag", "Last-Modified")
PAGE_START = re.compile(rb"\s*<(!doctype|html)", re.IGNORECASE)
LINK = re.compile(r"""<a\s[^>]*?href=["']?([^"'?#>]*)""", re.IGNORECASE)


@dataclass(frozen=True)
class WebFile:
    """What a server said about a file when it was listed."""

    url: str
    length: int | None  # as it is sent
    version: dict[str, str]
    has_ranges: bool
    is_packed: bool  # compressed for the journey, though we asked for the plain bytes
    digest: str = ""  # where there is no version

    @classmethod
    def at(cls, url: str) -> "WebFile":
        name = without_secrets(url)

        def ask() -> "WebFile":
            with get(url) as response:  # A signed URL is good for GET only, and not for HEAD.
                headers = response.headers
                length = response.length
                is_html = headers.get_content_type() == "text/html" and not name.endswith((".html", ".htm"))
                if is_html and PAGE_START.match(response.read(256)):
                    raise UserError(
                        f"{name} is a web page, not a data file. Give the address of the raw file, "
                        "or end a folder's address with a slash."
                    )
            version = {header: headers[header] for header in VERSION_HEADERS if header in headers}
            has_ranges = headers["Accept-Ranges"] == "bytes"
            is_packed = headers["Content-Encoding"] == "gzip" and not name.endswith((".gz", ".gzip"))
            return cls(url, length, version, has_ranges, is_packed)

        file = patiently(url, ask)
        if file.version and file.length is not None:
            return file
        # Only the content can tell whether this file has changed, and whether all of it arrives.
        with _Download(file) as download:
            digest = hashlib.file_digest(download, "sha256").hexdigest()
            return replace(file, length=download.tell(), digest=digest)

    @property
    def size(self) -> int:
        return self.length or 0

    @property
    def stamp(self) -> str:
        return self.digest or " ".join(self.version.values())

    def open(self) -> IO[bytes]:
        stream = io.BufferedReader(_Download(self), BLOCK_BYTES)
        return cast(IO[bytes], gzip.open(stream)) if self.is_packed else stream


class _Download(io.RawIOBase):
    """After a dropped connection it goes on from the same byte, if the file is still the same."""

    def __init__(self, file: WebFile) -> None:
        self._file = file
        self._response: HTTPResponse | None = None
        self._position = 0
        self._hash = hashlib.sha256()  # of what was read so far
        self._is_in_order = True

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file.has_ranges and self._file.length is not None

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        starts = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        position = starts[whence] + offset
        if position != self._position:
            self._hang_up()
            self._position = position
            self._is_in_order = False
        return position

    def readinto(self, buffer: Any) -> int:
        is_at_end = self._file.length is not None and self._position >= self._file.length
        block = b"" if is_at_end else patiently(self._file.url, lambda: self._read(len(buffer)))
        buffer[: len(block)] = block
        self._position += len(block)
        self._hash.update(block)
        if not block and self._is_in_order and self._file.digest not in ("", self._hash.hexdigest()):
            raise self._changed()
        return len(block)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _read(self, size: int) -> bytes:
        try:
            block = (self._response or self._connect()).read1(size)
            if not block and self._file.length is not None:
                raise IncompleteRead(block)
        except BaseException:
            self._hang_up()
            raise
        return block

    def _connect(self) -> HTTPResponse:
        file = self._file
        start = self._position
        last = "" if file.length is None else file.length - 1
        self._response = response = get(file.url, {"Range": f"bytes={start}-{last}"} if start else {})
        sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
        length = response.length
        if sent:
            length = None if sent[2] == "*" else int(sent[2])
        if any(response.headers.get(header, value) != value for header, value in file.version.items()):
            raise self._changed()
        if None not in (length, file.length) and length != file.length:
            raise self._changed()
        if not sent:
            self._skip_what_was_read(response)
        elif int(sent[1]) != start:
            raise self._changed()
        return response

    def _skip_what_was_read(self, response: HTTPResponse) -> None:
        """A server without ranges starts again at the first byte."""
        skipped = hashlib.sha256()
        missing = self._position
        while missing:
            if not (block := response.read1(min(missing, BLOCK_BYTES))):
                raise IncompleteRead(block)
            skipped.update(block)
            missing -= len(block)
        if self._is_in_order and skipped.digest() != self._hash.digest():
            raise self._changed()

    def _hang_up(self) -> None:
        if self._response:
            self._response.close()
        self._response = None

    def _changed(self) -> UserError:
        name = without_secrets(self._file.url)
        return UserError(f"{name} changed on the server while it was read. Run the command again.")


def links_below(url: str) -> Iterator[tuple[str, str]]:
    """Each file's URL, and the folder that was named or matched, or "" if the file itself was."""
    address = escaped(without_secrets(url))
    login = found[0] if (found := LOGIN.search(url)) else ""
    query = re.sub(r"^[^?]*", "", LOGIN.sub("", url, count=1))

    def with_secrets(link: str) -> str:
        return link.replace("://", f"://{login}", 1) + query

    def index(folder: str) -> list[str]:
        def fetch() -> str:
            with get(with_secrets(folder)) as response:
                return response.read().decode(errors="replace")

        page = patiently(folder, fetch)
        links = {urljoin(folder, escaped(html.unescape(link))) for link in LINK.findall(page)}
        return sorted(link for link in links if re.fullmatch(re.escape(folder) + "[^/]+/?", link))

    def matches(link: str, patterns: list[str]) -> Iterator[str]:
        if not any(patterns):
            yield link
        elif link.endswith("/"):
            if patterns[0] == "**":
                yield from matches(link, patterns[1:])
            for inner in index(link):
                name = unquote(inner.removeprefix(link).rstrip("/"))
                if fnmatchcase(name, unquote(patterns[0])) and not name.startswith("."):
                    yield from matches(inner, patterns if patterns[0] == "**" else patterns[1:])

    def files_in(link: str) -> Iterator[str]:
        if not link.endswith("/"):
            yield link
            return
        for inner in index(link):
            yield from files_in(inner)

    if address.count("/") == 2:  # Only a host.
        address += "/"
    root = address[: address.rfind("/", 0, address.index("*")) + 1] if "*" in address else address
    for match in matches(root, address.removeprefix(root).split("/")):
        for link in files_in(match):
            yield with_secrets(link), match if match.endswith("/") else ""
