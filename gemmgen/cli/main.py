"""The `gemmgen` command."""

import warnings
from typing import Any

import click

from gemmgen.cli.database import db
from gemmgen.cli.devices import devices
from gemmgen.cli.exports import export, report
from gemmgen.cli.measure import bench, verify
from gemmgen.cli.output import notice
from gemmgen.cli.profiles import check, emit
from gemmgen.cli.repeats import StrictGroup
from gemmgen.cli.tune import tune
from gemmgen.device.identity import printable
from gemmgen.errors import GemmgenError


class _Commands(StrictGroup):
    """Shows our errors and warnings as messages, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: notice(f"Warning: {message}")
            try:
                return super().invoke(ctx)
            except GemmgenError as error:
                raise click.ClickException(printable(str(error))) from None


@click.group(
    cls=_Commands,
    commands=[devices, tune, check, emit, bench, verify, export, report, db],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="gemmgen")
def main() -> None:
    """Tune, check and emit GEMM kernels for OpenCL devices."""
