"""gemmgen db"""

from pathlib import Path

import click

from gemmgen.cli.output import json_option, notice, print_json, print_table, speed, winner_json
from gemmgen.cli.what import db_option
from gemmgen.errors import DatabaseError
from gemmgen.store import shipping
from gemmgen.store.files import file_to_write, files_to_read
from gemmgen.store.reader import read


@click.command("list")
@db_option
@json_option
def list_winners(db: Path | None, as_json: bool) -> None:
    """List the winners in one database, or in all that matmul reads."""
    winners, faults = {}, []
    for path in files_to_read(db)[:1] if db else files_to_read(None):
        try:
            contents = read(path)
        except DatabaseError as error:
            faults.append(str(error))
            continue
        winners[path] = contents.winners
        faults += contents.faults
        if contents.winners and not as_json:
            notice(str(path))
            rows = (
                (x.device, x.problem, speed(x.problem, x.seconds, "unmeasured"), x.profile)
                for x in contents.winners
            )
            print_table("device,problem,GFLOP/s,profile", rows)
    if as_json:
        print_json(winner_json(x) | {"database": str(db)} for db in winners for x in winners[db])
    if faults:
        raise DatabaseError("\n".join(faults))
    if not any(winners.values()):
        notice("No winners are stored. `gemmgen tune` finds some.")


@click.command()
@click.argument("sources", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--db", required=True, type=click.Path(dir_okay=False, path_type=Path), help="Merge into this."
)
def merge(sources: tuple[Path, ...], db: Path) -> None:
    """Add other databases' winners, limits and trials to one."""
    shipping.merge([source.absolute() for source in sources], file_to_write(db))
    notice(f"{db} now holds {len(read(file_to_write(db)).winners)} winners.")


@click.command("export")
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--device", help="Only devices whose name or platform has this in it.")
@db_option
def export_winners(out: Path, device: str | None, db: Path | None) -> None:
    """Write the winners alone to a small file, to ship with an app."""
    contents = shipping.sound_contents(file_to_write(db))
    if device:
        if out.exists() and out.samefile(contents.path):
            raise DatabaseError(f"{out} would lose its other devices' winners; name another file")
        contents = shipping.only(contents, shipping.stored_devices([contents], device))
    shipping.export([contents], out.absolute())
    notice(f"Wrote {len(contents.winners)} winners to {out} ({out.stat().st_size:,} bytes).")
