"""The database's format. A released migration never changes; a new one is added below it."""

from sqlite_utils import Database, Migrations

APPLICATION_ID = int.from_bytes(b"GEMM")
TABLES = {"devices", "learned_limits", "trials", "winners"}

migrations = Migrations("gemmgen")


@migrations(name="001_create")
def _create(db: Database) -> None:
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    identity = {"platform": str, "vendor": str, "name": str, "architecture": str}
    db.create_table("devices", {"id": int, **identity, "limits": str}, pk="id", not_null=identity)
    db.table("devices").create_index(list(identity), unique=True)

    owner = [("device_id", "devices", "id")]
    learned = {"device_id": int, "driver": str, "family": str}
    db.create_table(
        "learned_limits",
        {**learned, "work_items": int, "local_bytes": int},
        pk=tuple(learned),
        not_null=learned,
        foreign_keys=owner,
    )

    target = {"device_id": int, "dtype": str, "precision": str, "layout": str}
    target |= {"batch": int, "m": int, "n": int, "k": int, "family": str}
    result = {"profile": str, "driver": str, "generator": int}
    db.create_table(
        "trials",
        {
            "id": int,
            **target,
            **result,
            "source": str,
            "outcome": str,
            "seconds": float,
            "detail": str,
        },
        pk="id",
        not_null=target | result,
        foreign_keys=owner,
    )
    db.table("trials").create_index(list(target))
    db.create_table(
        "winners",
        {**target, **result, "measured": int, "seconds": float, "default_seconds": float},
        pk=tuple(target),
        not_null=target | result,
        foreign_keys=owner,
    )


@migrations(name="002_formats")
def _key_by_formats(db: Database) -> None:
    """Each operand's format joins the key. Until now, all three had the row's dtype."""
    formats = ["a_format", "b_format", "c_format"]
    for table in map(db.table, ("trials", "winners")):
        for column in formats:
            table.add_column(column, str, not_null_default="")
        db.execute(f"UPDATE {table.name} SET {', '.join(f'{x} = dtype' for x in formats)}")
    db.table("winners").transform(pk=(*db.table("winners").pks, *formats))
