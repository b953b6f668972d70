"""The nancheck command."""

import argparse
import platform
from collections.abc import Sequence

import numpy
import torch

from nancheck._ops import native
from nancheck._version import __version__


def _info() -> None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = "torch sees none" if accelerator is None else f"torch sees {accelerator.type}"
    facts = {
        "nancheck": __version__,
        "torch": torch.__version__,
        "numpy": numpy.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **native.describe(),
        "other devices": f"plain torch; nancheck has no kernels for them ({found})",
    }
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:{width}}  {value}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="nancheck", description="Catch NaN and inf in PyTorch, and see where they were born."
    )
    parser.add_argument("--version", action="version", version=f"nancheck {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions and the back ends in use")
    parser.parse_args(argv)
    _info()
    return 0
