"""Forks a torch_server.py for each spec file that asks, so that a run imports PyTorch only once.

A line of input names two pipes, less ".requests" and ".replies". Arguments are more modules to import.
"""

import contextlib
import gc
import importlib
import os
import signal
import sys
import traceback
from types import ModuleType


def import_all() -> ModuleType | None:
    """The server, or None without PyTorch. Specs report any other module that is missing."""
    server = None
    with contextlib.suppress(SystemExit):
        server = importlib.import_module("torch_server")
    for name in sys.argv[1:]:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    return server


def serve(server: ModuleType | None, pipes: str) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(pipes + ".requests", os.O_RDONLY), 0)
    os.dup2(os.open(pipes + ".replies", os.O_WRONLY), 1)
    if server:
        server.main()


def main() -> None:
    server = None
    for count, line in enumerate(sys.stdin):
        if count == 0:
            server = import_all()
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        if os.fork() == 0:
            try:
                serve(server, line.rstrip("\n"))
            except Exception:
                traceback.print_exc()
            os._exit(0)


if __name__ == "__main__":
    main()
