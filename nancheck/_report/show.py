"""nancheck show."""

import argparse
import os
import sys
from pathlib import Path

from nancheck._files import UnreadableFileError
from nancheck._report import output
from nancheck._report.folders import folder_of, incident_folders, read_incident
from nancheck._wording import as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="FOLDER",
        help="an incident's folder, or a directory of them",
    )


def main(arguments: argparse.Namespace) -> int:
    """A folder that cannot be read does not keep the others from being shown."""
    folders = [folder for path in arguments.folders for folder in _folders_at(folder_of(path))]
    status = 0
    for folder in folders:
        try:
            incident, _ = read_incident(folder)
        except UnreadableFileError as error:
            print(f"nancheck show: {error}", file=sys.stderr)
            status = 2
            continue
        text = "\n".join(map(as_text, str(incident).split("\n")))
        text = output.coloured(text) if output.takes_colour(sys.stdout) else text
        print(f"{as_text(str(folder))}\n{text}\n" if folders[1:] else text)
    return status


def _folders_at(path: Path) -> list[Path]:
    may_hold_several = os.path.isdir(path) and not os.path.exists(path / "incident.json")
    return (incident_folders(path) if may_hold_several else []) or [path]
