"""`dop-rt serve`."""

import signal
import sys
from typing import Any

import click

from dop_rt.cli import options
from dop_rt.config import ClassifierConfig, OutputConfig, ServerLimits, Settings
from dop_rt.utils.logging import logger
from dop_rt.utils.option_fields import pop_fields

_THRESHOLDS = ("min_score", "min_cosine")


@click.command(cls=options.GroupedCommand)
@options.label_options
@click.option("--host", default="127.0.0.1", show_default=True, help="A non-loopback address requires --token.")
@click.option("--port", default=8000, show_default=True, type=click.IntRange(0, 65535), help="0 selects a free port.")
@click.option("--token", envvar="DOP_RT_TOKEN", show_envvar=True, help="The bearer token that clients must send.")
@options.make_field_options(ServerLimits)
@options.make_field_options(OutputConfig, only=_THRESHOLDS)
@options.examples_option
@options.method_option
@options.escalate_option
@options.model_options
@options.make_field_options(Settings)
@options.quiet_option
def serve(
    labels_file: str | None,
    typed_labels: tuple[str, ...],
    host: str,
    port: int,
    token: str | None,
    **option_values: Any,
) -> None:
    """Serve classification (Hugging Face's protocol) and embeddings (OpenAI's) over HTTP."""
    option_values = options.drop_unset(option_values)
    limits = ServerLimits(**pop_fields(ServerLimits, option_values))
    labels = options.collect_labels(labels_file, typed_labels) if labels_file or typed_labels else []
    config = ClassifierConfig.from_options(labels, **option_values)
    thresholds = {name: getattr(config.output, name) for name in _THRESHOLDS if name in option_values}
    if config.examples and not labels:
        raise click.UsageError("--examples needs the labels that they are examples of; add --labels")

    from dop_rt.server.auth import is_loopback

    if not token and not is_loopback(host):
        raise click.UsageError(f"other machines can reach {host}; set a bearer token with DOP_RT_TOKEN or --token")

    from dop_rt.server.app import bind_socket, make_server
    from dop_rt.server.label_sets import LabelSets
    from dop_rt.server.service import Service

    with bind_socket(host, port) as listener:
        label_sets = LabelSets(config, limits, **thresholds)
        server = make_server(Service(label_sets, limits), token)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn finishes its requests, then raises it again
        listener.listen()
        logger.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        server.run([listener])
