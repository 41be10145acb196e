import subprocess
import sys

import pytest

SCRIPT_TEMPLATE = """
import signal, sys, time
sys.path.append({module_directory!r})
signal.signal(signal.SIGINT, signal.default_int_handler)
from dop_rt.__main__ import run
from dop_rt.cli import main

class InterruptedFinalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

@main.command("interrupt")
def trigger_interrupt():
    {command_body}

run()
"""
SUPPRESSING_MODULE = """
import signal
try:
    signal.raise_signal(signal.SIGINT)
except BaseException:
    pass
"""


@pytest.mark.parametrize(
    "command_body",
    [
        "import suppresses_interrupt; time.sleep(60)",
        "import suppresses_interrupt",
        "InterruptedFinalizer(); time.sleep(60)",
    ],
)
def test_sigint_during_import_or_finalizer_stops_command(tmp_path, command_body):
    (tmp_path / "suppresses_interrupt.py").write_text(SUPPRESSING_MODULE)
    script = SCRIPT_TEMPLATE.format(module_directory=str(tmp_path), command_body=command_body)
    process = subprocess.run([sys.executable, "-c", script, "interrupt"], capture_output=True, text=True, timeout=50)
    assert (process.returncode, process.stderr) == (130, "error: interrupted\n")
