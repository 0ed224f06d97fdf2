"""The benchmark harness, behind both `shmring bench` and the repository's `bench/run.py`.

A *workload* is a dataset, a batch size and its *contenders*. A *trial* is one contender on one
workload, in a process forked for it alone. Trials are interleaved, and each figure is a median.

`model` has every option, `trial` the timed loop, `limit` the limit, and `runner` the processes.
The docstring of `bench/targets.py` says how to add a workload.
"""
