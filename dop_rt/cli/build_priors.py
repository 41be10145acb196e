"""`make priors`: learns again the priors that the package contains for each named backbone."""

import click

from dop_rt.config import BACKBONES, RuntimeConfig


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BACKBONES)))
def main(names: tuple[str, ...]) -> None:
    from dop_rt.runtime.backbone import Backbone
    from dop_rt.runtime.priors import get_packaged_path, learn_priors

    for name in names or BACKBONES:
        backbone, path = Backbone.load(name, None, RuntimeConfig()), get_packaged_path(name)
        path.write_bytes(learn_priors(backbone.artifacts, backbone.runner))
        click.echo(path)


if __name__ == "__main__":
    main()
