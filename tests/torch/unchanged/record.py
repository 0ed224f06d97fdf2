"""The scripts beside this know nothing of shmring. Each saves what it saw, for comparison."""

import gc
import hashlib
import json
import multiprocessing
import os

import psutil


def digest(tensors):
    content = b"".join(tensor.detach().contiguous().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(content).hexdigest()


def save(rank=0, **results):
    """Drop the loaders first."""
    gc.collect()
    # A loader that is still alive keeps its template, whose children are the workers.
    results["workers left"] = sum(
        len(psutil.Process(child.pid).children()) if child.name.endswith("template") else 1
        for child in multiprocessing.active_children()
    )
    with open(os.path.join(os.environ["RESULTS"], f"{rank}.json"), "w") as file:
        json.dump(results, file)
