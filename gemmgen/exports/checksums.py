"""An exported file ends with its checksum, so that only an unedited export is ever replaced."""

import zlib
from pathlib import Path

from gemmgen.errors import OptionError

C_COMMENT = "/* {} */"
HTML_COMMENT = "<!-- {} -->"


def with_checksum(text: str, comment: str) -> str:
    return text + "\n" + comment.format(f"gemmgen checksum {zlib.crc32(text.encode()):08x}") + "\n"


def require_replaceable(path: Path, comment: str) -> None:
    found = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    body = found.removesuffix("\n").rpartition("\n")[0]
    if found and found != with_checksum(body, comment):
        raise OptionError(
            f"{path} was not written by gemmgen or has changed since, so it was left as it is; "
            "delete it, or write elsewhere"
        )
