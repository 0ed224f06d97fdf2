"""Which failed requests are tried again and when, and the error for one that is given up."""

import contextlib
import email.utils
import itertools
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor

from shmring.data._storage import urls
from shmring.data._storage.errors import FetchError, RecordError, RefusedError

_PAUSES = (0.05, 0.2, 0.5, 1, 2, 4)  # Seconds, before each further try.
_LONGEST_WAIT = 300  # Seconds. A server that asks for more is given up at once.
_MISSING, _WORTH_ANOTHER_TRY = (404, 410), (408, 425, 429)
_this_thread = threading.local()
_log = logging.getLogger("shmring")


class BadAnswer(Exception):
    """An answer that is not what was asked for. Its text is ours, and holds no secret."""

    def __init__(self, problem: str, status: int = 0, wait: float = 0) -> None:
        super().__init__(problem)
        self.status, self.wait = status, wait


def bad_status(status: int, headers: Mapping[str, str], code: str = "") -> BadAnswer:
    """`code` is the service's own word for the fault."""
    return BadAnswer(f"status {status} {code}".strip(), status, _seconds_asked_for(headers))


@contextlib.contextmanager
def thread_pool(size: int) -> Iterator[ThreadPoolExecutor]:
    """Once an error or Ctrl-C leaves the block, its threads wait for no further try."""
    abandoned = threading.Event()
    pool = ThreadPoolExecutor(
        size, initializer=lambda: setattr(_this_thread, "abandoned", abandoned)
    )
    try:
        yield pool
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


def retrying[T](request: Callable[[], T], url: str, offset: int | None = None) -> T:
    """The request's result. An error from here has no other as its cause: those quote the URL."""
    what = urls.shown(url) if offset is None else f"{urls.shown(url)}, offset {offset},"
    for tries in itertools.count(1):
        try:
            return request()
        except RecordError:
            raise
        except Exception as error:
            answer = _as_answer(error, url)
        if answer.status in _MISSING:
            raise FileNotFoundError(
                f"{urls.shown(url)} does not exist ({answer}). Check the address, and end it "
                "with a slash if it is a folder."
            )
        if 400 <= answer.status < 500 and not (answer.status in _WORTH_ANOTHER_TRY or answer.wait):
            raise RefusedError(
                f"{what} was refused ({answer}). Check the address and the credentials, and that "
                "no signature has expired."
            )
        if answer.wait > _LONGEST_WAIT:
            raise FetchError(
                f"{what} could not be read ({answer}). The server asks for a wait of "
                f"{answer.wait:,.0f} s, and the longest that we wait is {_LONGEST_WAIT} s."
            )
        # Some servers send a page for each file that they lack, so an opening gives up sooner.
        if tries > len(_PAUSES) or (answer.status == 200 and offset is None and tries == 3):
            break
        if answer.wait:
            _log.warning("%s is tried again in %.0f s, as its server asks.", what, answer.wait)
        _pause(max(_PAUSES[tries - 1], answer.wait))
    if answer.status == 200:
        raise RecordError(
            f"The server of {what} ignores requests for a range, or sends another page in the "
            "file's place. Serve the file with one that honours them, or download it."
        )
    raise FetchError(
        f"{what} could not be read in {tries} tries ({answer}). The server or the "
        "network is failing, or the address is wrong."
    )


def _pause(seconds: float) -> None:
    if getattr(_this_thread, "abandoned", threading.Event()).wait(seconds):
        raise CancelledError


def _as_answer(error: Exception, url: str) -> BadAnswer:
    if isinstance(error, BadAnswer):
        return error
    problem = type(error).__name__
    if url == urls.shown(url):  # Or the library may quote a secret in a form that we do not know.
        problem += f": {urls.without_secrets(str(error))}"
    if isinstance(error, FileNotFoundError):
        return BadAnswer(problem, 404)
    return BadAnswer(problem, 403 if isinstance(error, PermissionError) else 0)


def _seconds_asked_for(headers: Mapping[str, str]) -> float:
    asked = headers.get("retry-after", "").strip()
    if asked.isdecimal():
        return int(asked)
    if date := email.utils.parsedate_tz(asked):
        now = email.utils.parsedate_tz(headers.get("date", ""))  # By the server's own clock.
        return email.utils.mktime_tz(date) - (email.utils.mktime_tz(now) if now else time.time())
    # The Hugging Face Hub says instead that no request remains, and when that will change.
    reset = re.search(r"\br=0; *t=(\d+)", headers.get("ratelimit", ""))
    return int(reset[1]) if reset else 0
