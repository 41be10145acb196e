"""The command line. Each command imports its heavy dependencies lazily, so that `--help` starts quickly."""

import logging
import os
import sys
import warnings
from typing import Any

import click
from tqdm.contrib.logging import logging_redirect_tqdm

from dop_rt import __version__
from dop_rt.cli.cache import cache
from dop_rt.cli.classify import classify
from dop_rt.cli.doctor import doctor
from dop_rt.cli.embed import embed
from dop_rt.cli.evaluate import evaluate
from dop_rt.cli.export import export
from dop_rt.cli.report import report
from dop_rt.cli.search import search
from dop_rt.cli.serve import serve
from dop_rt.cli.sort import sort
from dop_rt.cli.styles import styles
from dop_rt.errors import DopError, UsageError, format_error
from dop_rt.utils.logging import logger
from dop_rt.utils.telemetry import disable_telemetry

_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2
_EXIT_INTERRUPTED = 130
_EXTRA_BY_PACKAGE = {
    **dict.fromkeys(("matplotlib", "sklearn"), "plot"),
    **dict.fromkeys(("fastapi", "fastapi_offline", "prometheus_client", "starlette", "uvicorn"), "serve"),
    **dict.fromkeys(("pydantic", "pydantic_core", "python_multipart"), "serve"),
    "ray": "ray",
}


class _MainGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Configure logging and run the command. Print an exception as one line, unless DOP_RT_DEBUG is set."""
        disable_telemetry()
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        try:
            with logging_redirect_tqdm([logger]), warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="PIL")  # its metadata warnings do not name the file
                return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):  # click exits silently on a closed pipe
            raise
        except KeyboardInterrupt:
            exit_code, message = _EXIT_INTERRUPTED, "interrupted"
        except Exception as error:
            if os.environ.get("DOP_RT_DEBUG"):
                raise
            exit_code = _EXIT_USAGE_ERROR if isinstance(error, UsageError | click.UsageError) else _EXIT_FAILURE
            message = _describe_error(error)
        click.echo(f"error: {message}", err=True)
        sys.exit(exit_code)


def _describe_error(error: Exception) -> str:
    """Return one line that states the cause of `error` and, if possible, the fix."""
    if isinstance(error, click.ClickException):
        return format_error(Exception(error.format_message()))
    if isinstance(error, DopError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and (extra := _EXTRA_BY_PACKAGE.get(str(error.name).partition(".")[0])):
        return f"{error.name} is not installed; install dop-rt with its [{extra}] extra"
    if isinstance(error, OSError) and error.strerror:
        prefix = f"{error.filename}: " if error.filename else ""
        return f"{prefix}{error.strerror.lower()}; check the path, its permissions and the free space"
    if isinstance(error, UnicodeEncodeError) and error.encoding == sys.getfilesystemencoding() != "utf-8":
        return f"the locale's {error.encoding} encoding cannot represent {error.object[-100:]!a}; set PYTHONUTF8=1"
    return f"{type(error).__name__}: {format_error(error)}; set DOP_RT_DEBUG=1 for the traceback"


@click.group(
    cls=_MainGroup,
    commands=[cache, classify, doctor, embed, evaluate, export, report, search, serve, sort, styles],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="dop-rt")
def main() -> None:
    """Label images from a list of words, in any visual style, with no training data."""
