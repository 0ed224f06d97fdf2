"""URLs as text: as they are sent, and as they may be shown.

A URL's user, password and query can be secrets. They appear in no message and no saved file.
"""

import re
from urllib.parse import quote

_SCHEME = re.compile(r"[a-zA-Z][\w+.-]*://")
# The second form is a password that holds a slash, as keys do. Digits and a slash are a port.
_USER = re.compile(rf"^({_SCHEME.pattern})(?:[^/]*|[^/:\[]*:(?!\d+/).*?)@")
_QUERY_OR_KEY = re.compile(r"\?\S*=\S*|(?<=Bearer )\S+|(?<=Signature=)\S+")
_NOT_FOR_A_URL = re.compile(r"[^\w\-.~:/?#\[\]@!$&'()*+,;=%]|%(?![0-9a-fA-F]{2})", re.ASCII)


def is_url(name: str) -> bool:
    return bool(_SCHEME.match(name))


def scheme_of(url: str) -> str:
    return url.partition("://")[0].lower()


def split_query(url: str) -> tuple[str, str]:
    """The query keeps its question mark. Outside HTTP, one with no `=` after it is in a name."""
    user = _USER.match(url)
    start = url.find("?", user.end() if user else 0)
    if start < 0 or not (scheme_of(url) in ("http", "https") or "=" in url[start:]):
        return url, ""
    return url[:start], url[start:]


def shown(name: str) -> str:
    """A URL without its user, password and query, or a path as it is."""
    return _USER.sub(r"\1", split_query(name)[0]) if is_url(name) else name


def without_secrets(message: str) -> str:
    """Another library's message may quote a header, or a signed URL that it was redirected to."""
    message = re.sub(rf"{_SCHEME.pattern}\S*", lambda url: shown(url[0]), message)
    return _QUERY_OR_KEY.sub("", message)


def escaped(text: str) -> str:
    """Escape only what cannot be sent. A signature covers the escapes that are there already."""
    return _NOT_FOR_A_URL.sub(lambda found: quote(found[0], safe=""), text)
