"""Places that the user names, which are paths or URLs."""

import re


def is_url(location: str) -> bool:
    return "://" in location


def without_secrets(location: str) -> str:
    """A URL without its password and query, which may be a signature; a path as it is."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", location) if is_url(location) else location
