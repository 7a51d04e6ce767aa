"""An exported file ends with its checksum, so that only an unedited export is ever replaced."""

import zlib
from pathlib import Path

from gemmgen.errors import OptionError


def write_files(files: dict[Path, str], comment: str, kernels: Path | None = None) -> None:
    """`comment` is a format string. The folder `kernels` is made, or cleared of old kernels."""

    def signed(text: str) -> str:
        return f"{text}\n{comment.format(f'gemmgen checksum {zlib.crc32(text.encode()):08x}')}\n"

    try:
        stale = list(kernels.glob("[0-9][0-9][0-9]*_*.cl")) if kernels else []
        for path in (*files, *stale):
            found = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
            if found and found != signed(found.removesuffix("\n").rpartition("\n")[0]):
                raise OptionError(
                    f"{path} was not written by gemmgen or has changed since, so it was left as "
                    "it is; delete it, or write elsewhere"
                )
        for path in stale:
            path.unlink()
        if kernels:
            kernels.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(signed(text), encoding="utf-8")
    except OSError as error:
        raise OptionError(f"cannot write {error.filename or path}: {error.strerror}") from None
