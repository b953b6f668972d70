"""The files that users keep: strict JSON that says what it is, and which version of that."""

import json
import math
import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nancheck._version import __version__
from nancheck._wording import as_text

# Parsed, JSON can take 50 times its size, so only nancheck's own large formats may pass this.
_MAX_BYTES = 2**24
_NONFINITE = ("nan", "inf", "-inf")


class UnreadableFileError(ValueError):
    """The message names the file and the cause, and is fit to show as it is."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        return as_text(f"cannot read {self.args[0]}: {self.args[1]}")


@dataclass(frozen=True)
class Format:
    """Adding a key keeps the version. Any other change raises it; old ones stay readable."""

    kind: str  # such as "history"
    version: int
    max_bytes: int = _MAX_BYTES  # of a file that begins as `stamp` begins it

    def stamp(self, content: dict[str, Any]) -> dict[str, Any]:
        header = {"format": f"nancheck {self.kind}", "version": self.version}
        return {**header, "nancheck": __version__, **content}

    def read(self, path: Path) -> dict[str, Any]:
        document = _read_json(path, self)
        found = document.get("format") if isinstance(document, dict) else None
        if found != f"nancheck {self.kind}":
            ours = isinstance(found, str) and found.startswith("nancheck ")
            what = f"a {found:.40}" if ours else "JSON"
            raise UnreadableFileError(path, f"it is {what}, but not a nancheck {self.kind}")
        version = document.get("version")
        if type(version) is not int or version < 1:
            rule = f"its `version` must be an integer of at least 1; got {version!r:.40}"
            raise UnreadableFileError(path, rule)
        if version > self.version:
            raise UnreadableFileError(
                path,
                f"a newer nancheck wrote it, in version {version} of the format, and nancheck "
                f"{__version__} reads up to version {self.version}; upgrade nancheck",
            )
        return dict(document)


def _read_json(path: Path, expected: Format) -> Any:
    try:
        with path.open("rb") as file:
            stamped = f'"nancheck {expected.kind}"'.encode() in file.peek()[:100]
            limit = expected.max_bytes if stamped else _MAX_BYTES
            # A pipe has no size, and shows it only when it is read.
            if os.fstat(file.fileno()).st_size > limit or len(data := file.read(limit + 1)) > limit:
                what = "a" if stamped else "a file that does not begin as a"
                cause = f"the limit of {limit >> 20} MiB for {what} nancheck {expected.kind}"
                raise UnreadableFileError(path, f"it is larger than {cause}")
    except OSError as error:
        raise UnreadableFileError(path, error.strerror or str(error)) from None
    if not data.strip():
        raise UnreadableFileError(path, "it is empty")
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        text = error.doc.strip()
        cut = not error.doc[error.pos :].strip() or error.msg.startswith("Unterminated")
        cut |= not text.endswith("}") and error.msg != "Extra data"
        what = "it is cut short" if cut and text.startswith("{") else "it is not JSON"
        where = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        raise UnreadableFileError(path, f"{what} ({where})") from None
    except MemoryError:
        raise UnreadableFileError(path, "it does not fit in memory") from None
    except UnicodeDecodeError:
        raise UnreadableFileError(path, "it is not JSON, nor any text in UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise UnreadableFileError(path, f"nancheck did not write it ({error})") from None


def write_json(path: Path, document: dict[str, Any], *, indent: int | None = None) -> None:
    """A reader sees the old file or the whole new one. Raises OSError."""
    separators = (",", ":") if indent is None else None
    text = json.dumps(document, allow_nan=False, indent=indent, separators=separators)
    target = Path(os.path.realpath(path))  # a link stays a link
    if target.exists() and not target.is_file():
        path.write_text(f"{text}\n", encoding="utf-8")  # a pipe or a device must not be replaced
        return
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        scratch.write_text(f"{text}\n", encoding="utf-8")
        scratch.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if os.path.lexists(scratch):
            scratch.unlink()


def from_float(value: float) -> float | str:
    """Strict JSON has no NaN or inf, so those are written as strings."""
    return float(value) if math.isfinite(value) else str(float(value))


def to_float(value: object) -> float:
    """The reverse of `from_float`. Raises ValueError."""
    if type(value) in (int, float) or value in _NONFINITE:
        try:
            return float(value)  # type: ignore[arg-type]
        except OverflowError:
            pass
    raise ValueError(f'expected a number, "nan", "inf" or "-inf"; got {value!r:.40}')
