"""Starts a module of this package in a new interpreter.

`multiprocessing` would import the user's script again, and neither it nor loky works inside a daemonic pool worker.
"""

import os
import subprocess
import sys
from typing import IO

CAN_SPAWN_PYTHON = bool(sys.executable) and not hasattr(sys, "frozen")


def start_python_module(
    module: str, *arguments: str, stdin: int, stdout: int | IO[bytes] = subprocess.DEVNULL, **environment: str
) -> subprocess.Popen[bytes]:
    """Run `python -m module` with this process's import path. Only the parent receives Ctrl-C."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))} | environment,
        stdin=stdin,
        stdout=stdout,
        stderr=None if os.environ.get("DOP_RT_DEBUG") else subprocess.DEVNULL,
        process_group=0 if os.name == "posix" else None,
    )
