"""The error for a bad argument. It names the function, the rule and the value received."""

from numbers import Number
from typing import Any

import torch


def refusal(
    function: str, name: str, accepted: str, value: object, kind: type[Exception] = TypeError
) -> Exception:
    simple = value is None or isinstance(value, str | Number | torch.dtype)
    got = f"{value!r:.80}" if simple else f"a {type(value).__name__}"
    return kind(f"{function}: `{name}` must be {accepted}; got {got}")


def expect(function: str, name: str, accepted: str, value: object, types: Any) -> None:
    if not isinstance(value, types):
        raise refusal(function, name, accepted, value)
