"""HTTP requests that are tried again while there is hope. No message quotes a library or a server."""

import base64
import http.client
import ssl
import string
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from llama_small.console import say
from llama_small.errors import UserError
from llama_small.locations import LOGIN, without_secrets

SECONDS_OF_SILENCE = 120  # There is no limit on the whole, since tokenizing sets the pace.
SECONDS_BETWEEN_TRIES = (0, 1, 2, 4, 8, 16)
LONGEST_RETRY_AFTER = 300
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
ADVICE = {
    401: "Check the user and password in the URL",
    403: "Check that you have access, and that the URL's signature hasn't expired",
    407: "Check the user and password in HTTPS_PROXY or HTTP_PROXY",
}


def escaped(url: str) -> str:
    """Only spaces and letters beyond ASCII are respelled, since a signature covers the spelling."""
    return quote(url, safe=string.punctuation)


def get(url: str, headers: dict[str, str] | None = None) -> http.client.HTTPResponse:
    """Through the proxy that the environment names, if any."""
    opener = urllib.request.build_opener()
    headers = {"User-Agent": "llama_small"} | (headers or {})
    try:
        address = escaped(LOGIN.sub("", url, count=1))
        if login := LOGIN.search(url):
            opener.add_handler(_Login(address, unquote(login[0].removesuffix("@"))))
        request = urllib.request.Request(address, headers=headers)
        response: http.client.HTTPResponse = opener.open(request, timeout=SECONDS_OF_SILENCE)
    except (http.client.InvalidURL, ValueError):
        raise UserError(f"{without_secrets(url)} is no valid URL. Check its host and port.") from None
    return response


def patiently[T](url: str, attempt: Callable[[], T]) -> T:
    name = without_secrets(url)
    waits = iter(SECONDS_BETWEEN_TRIES)
    while True:
        retry_after = ""
        try:
            return attempt()
        except urllib.error.HTTPError as error:
            error.close()
            cause = f"the server answered {error.code} {http.client.responses.get(error.code, '')}".rstrip()
            if error.code in (404, 410):
                raise UserError(f"no files at {name}: {cause}.") from None
            if error.code not in PASSING_STATUSES:
                raise UserError(f"{name}: {cause}. {ADVICE.get(error.code, 'Check the URL')}.") from None
            retry_after = error.headers.get("Retry-After", "")
        except urllib.error.URLError as error:
            if isinstance(error.reason, ssl.SSLCertVerificationError):
                raise UserError(
                    f"{name}: {error.reason.verify_message}. SSL_CERT_FILE names the certificates to trust."
                ) from None
            cause = f"no connection ({getattr(error.reason, 'strerror', None) or 'check the host and proxy'})"
        except (OSError, http.client.HTTPException) as error:
            cause = f"the connection was cut short ({type(error).__name__})"
        if (wait := next(waits, None)) is None:
            raise UserError(f"{name}: {cause}, again and again. Try later, or download the file first.")
        if retry_after.isdecimal():
            wait = max(wait, min(int(retry_after), LONGEST_RETRY_AFTER))
        say(f"{name}: {cause}. Trying again in {wait} s")
        time.sleep(wait)


class _Login(urllib.request.BaseHandler):
    """Sends the password to its own server, and to no other that a redirection names."""

    def __init__(self, address: str, login: str) -> None:
        self._server = urlsplit(address)[:2]
        self._header = "Basic " + base64.b64encode((login if ":" in login else f"{login}:").encode()).decode()

    def http_request(self, request: Any) -> Any:
        if urlsplit(request.full_url)[:2] == self._server:
            request.add_unredirected_header("Authorization", self._header)
        return request

    https_request = http_request
