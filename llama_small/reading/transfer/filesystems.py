"""The disk and fsspec's other back ends, with their failures as errors that hold no secret."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fsspec.implementations.local import LocalFileSystem

from llama_small.errors import UserError
from llama_small.locations import is_url, without_secrets

LOCAL = LocalFileSystem()
S3_ADVICE = " For a public bucket, set FSSPEC_S3_ANON=true."


@contextmanager
def errors_named(location: str, action: str) -> Iterator[None]:
    """For the calls into a back end, each of which has errors of its own."""
    name = without_secrets(location)
    is_s3 = location.startswith(("s3://", "s3a://"))
    try:
        yield
    except UserError:
        raise
    except ImportError as error:
        advice = ' Run `pip install ".[s3]"` in the checkout.' if is_s3 else ""
        raise UserError(f"{name}: {error}.{advice}") from None
    except FileNotFoundError:
        raise UserError(f"no files at {name}.") from None
    except Exception as error:
        # A library may respell a secret in any way, so its words are shown only where there is none.
        words = re.sub(r"\?\S*", "", str(error)) if name == location else ""
        if is_url(location):
            words = without_secrets(words)
        cause = words.rstrip(".") or type(error).__name__
        raise UserError(f"can't {action} {name}: {cause}.{S3_ADVICE if is_s3 else ''}") from None
