"""The undocumented parts of fsspec's asynchronous file systems that `servers.py` needs."""

from collections.abc import Awaitable, Callable
from typing import Any

lazy import fsspec.asyn


def run_coroutine[T](file_system: Any, function: Callable[[], Awaitable[T]]) -> T:
    """Run `function` on the event loop of `file_system`, and wait for its result."""
    result: T = fsspec.asyn.sync(file_system.loop, function)
    return result


async def send_get(file_system: Any, url: object, headers: dict[str, str]) -> Any:
    """The aiohttp response, with the per-request part of `storage_options` applied."""
    options = dict(file_system.kwargs)
    options["headers"] = {**(options.get("headers") or {}), **headers}
    session = await file_system.set_session()
    return await session.get(url, **options)
