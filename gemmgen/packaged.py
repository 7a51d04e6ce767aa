"""Where the templates and the packaged database lie."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel holds both inside the package. A checkout holds them beside it, because a clone on
# Windows would turn links to them into text files.
_FOLDER = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

TEMPLATES = _FOLDER / "templates"
DATABASE = _FOLDER / "profiles.db"
