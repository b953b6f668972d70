"""Logs a report, and saves it."""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

from nancheck._faults import logger
from nancheck._incident import Incident

_COLOURS = (
    (r"^(error)(: .*)", "\x1b[1;31m\\1\x1b[0;1m\\2\x1b[0m"),
    (r"^(  -->|   \|)", "\x1b[1;34m\\1\x1b[0m"),
    (r"^(   = note:)", "\x1b[1m\\1\x1b[0m"),
    (r"^(   = help:)", "\x1b[1;36m\\1\x1b[0m"),
)


def _goes_straight_to_a_terminal() -> bool:
    """With no handler, logging writes to stderr. Any handler might write to a file."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or logger.hasHandlers()
    return not plain and sys.stderr is not None and sys.stderr.isatty()


def log(incident: Incident) -> None:
    text = str(incident)
    if _goes_straight_to_a_terminal():
        for pattern, coloured in _COLOURS:
            text = re.sub(pattern, coloured, text, flags=re.MULTILINE)
    logger.warning("%s", text)


def save(incident: Incident, directory: Path) -> None:
    """Each incident gets a folder. Failing to write it must not hide the incident."""
    prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-step{incident.step}-rank{incident.rank}-"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=directory) as scratch:
            folder = Path(scratch) / "incident"
            folder.mkdir()
            (folder / "report.txt").write_text(f"{incident}\n", encoding="utf-8")
            folder.rename(directory / (prefix + Path(scratch).name[1:]))
    except OSError as error:
        logger.warning("nancheck could not save its report in %s: %s", directory, error)
