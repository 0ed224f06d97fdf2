"""With this folder on PYTHONPATH, shmring takes Linux for macOS, and finds Linux's calls missing.

The kernel and the other libraries are still Linux's. So this shows that shmring calls nothing which
macOS lacks, and not how macOS answers the calls that it has.
"""

import fcntl
import mmap
import multiprocessing
import os
import resource
import select
import signal
import socket
import sys

import cloudpickle  # noqa: F401  (These three must see the real system.)
import numpy  # noqa: F401
import threadpoolctl  # noqa: F401

MISSING = {
    fcntl: "F_SETSIG F_OFD_SETLK F_OFD_GETLK",
    mmap: "MAP_POPULATE MADV_HUGEPAGE",
    os: "eventfd eventfd_write memfd_create pidfd_open posix_fadvise posix_fallocate "
    "preadv pwritev sched_getaffinity sched_setaffinity",
    select: "epoll",
    signal: "SIGRTMAX SIGRTMIN",
    socket: "SO_PEERCRED",
}


def refuse_proc(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(arguments[0])


for module, names in MISSING.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.addaudithook(refuse_proc)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
multiprocessing.set_start_method("spawn")

sys.platform = "darwin"
import shmring  # noqa: E402, F401

sys.platform = "linux"  # For the libraries that the program imports.
