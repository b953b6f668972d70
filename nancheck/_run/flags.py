"""The options of `install` as flags. They come from its signature, so that none is left behind."""

import argparse
import inspect
import os
import re
from typing import Any, Literal, get_args, get_origin

from nancheck._install import install

_FOUND_IN_THE_SCRIPT = ("model", "optimizer", "scaler")
_OPTIONS = {
    name: parameter
    for name, parameter in inspect.signature(install).parameters.items()
    if name not in _FOUND_IN_THE_SCRIPT
}
# For these, the flag is not the keyword's plain counterpart.
_HELP = {
    "on_incident": "What to do about an incident.",
    "directory": "Where reports are saved.",
    "save_tensors": "Also save the batch, random state and model state, up to 2 GiB.",
    "outside": "Do not follow the code outside the model.",
    "process_group": "Keep each rank's incidents to itself.",
}


def _help(name: str) -> str:
    documented = re.search(
        rf"^ {{4}}{name}: (.*(\n {{8}}.*)*)", inspect.getdoc(install) or "", re.M
    )
    text = _HELP.get(name) or (documented[1] if documented else "")
    default = _OPTIONS[name].default
    shown = "" if default is None or isinstance(default, bool) else f" Default: {default}."
    return (text + shown).replace("%", "%%")


def _add(parser: argparse.ArgumentParser, name: str) -> None:
    flag, parameter = name.replace("_", "-"), _OPTIONS[name]
    kinds = get_args(parameter.annotation) or (parameter.annotation,)  # the members of a union
    literals = (kind for kind in (parameter.annotation, *kinds) if get_origin(kind) is Literal)
    choices = [choice for literal in literals for choice in get_args(literal)]
    how: dict[str, Any]
    if parameter.default is True or name == "process_group":
        flag, how = f"no-{flag}", {"action": "store_false"}
    elif parameter.default is False:
        how = {"action": "store_true"}
    elif choices:
        how = {"choices": choices}
    elif int in kinds:
        how = {"type": int, "metavar": "N"}
    elif name == "directory":
        how = {"metavar": "FOLDER"}
    else:
        how = {"action": "append", "metavar": "PATTERN"}
    parser.add_argument(f"--{flag}", dest=name, help=_help(name), **how)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS  # only the flags that are given become options
    for name in _OPTIONS:
        _add(parser, name)
    parser.add_argument(
        "--no-directory",
        dest="directory",
        action="store_const",
        const=None,
        help="Save no reports.",
    )
    parser.add_argument(
        "--save-tensors-bytes",
        dest="save_tensors",
        type=int,
        metavar="N",
        help="Like --save-tensors, with this limit.",
    )


def options_of(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name, value in vars(arguments).items() if name in _OPTIONS}
    if directory := options.get("directory", _OPTIONS["directory"].default):
        # The script may change its working directory before it makes a model.
        options["directory"] = os.path.abspath(os.path.expanduser(directory))
    return options
