"""An asyncio server whose clients share the batches of one Pipeline.

    python examples/serve_asyncio.py --port 8000
    echo "one line of text" | nc -q 1 127.0.0.1 8000

Each line is a request, and is answered by one line of JSON. The model here only counts bytes.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import signal

import numpy as np

from shmring import Field, Pipeline

LONGEST = 256
SPEC = {"text": Field(LONGEST, "uint8", initial=0), "length": Field((), "int64")}


def preprocess(line, out):
    """In a worker process."""
    if len(line) > LONGEST:
        raise ValueError(f"A line may have {LONGEST} bytes, not {len(line)}.")
    out["text"][: len(line)] = np.frombuffer(line, np.uint8)
    out["length"] = len(line)


def model(batch):
    """On the pipeline's thread, with the lines of many clients at once."""
    spaces = (batch["text"] == ord(" ")).sum(axis=1).tolist()
    lengths = batch["length"].tolist()
    return [{"bytes": n, "spaces": count} for n, count in zip(lengths, spaces, strict=True)]


async def answer(pipe, line):
    try:
        # With timeout=0 a full queue refuses the request, where it would block the event loop.
        (result,) = await asyncio.wrap_future(pipe.submit([line], timeout=0))
    except (TimeoutError, ValueError) as error:
        return {"error": str(error)}
    return result


async def talk(pipe, reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        async for line in reader:
            reply = await answer(pipe, line.rstrip(b"\r\n"))
            writer.write(json.dumps(reply).encode() + b"\n")
            await writer.drain()


async def serve(port):
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with Pipeline(preprocess, model, spec=SPEC, batch_size=16, outputs="items", timeout=5) as pipe:
        server = await asyncio.start_server(functools.partial(talk, pipe), "127.0.0.1", port)
        print(f"Listening on port {server.sockets[0].getsockname()[1]}", flush=True)
        await stop.wait()
        server.close()
    print(pipe.stats())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    asyncio.run(serve(parser.parse_args().port))
