"""Says which line of which module an operation belongs to, also when it runs in backward."""

import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from nancheck import _torch
from nancheck._capture.functions import running_function
from nancheck._capture.sites import Site, is_ours, is_users, locate, stack
from nancheck._capture.tape import Entry
from nancheck._diagnosis.origin import Place

_KEY = "nancheck"


class Places:
    def __init__(self) -> None:
        self.calls = Counter[nn.Module]()  # in this micro-batch
        self.on_begin: Callable[[], None] = lambda: None  # the modules have been rewound
        self._entry: Entry
        self._bottom: FrameType | None = None
        self._functions: dict[int, Place] = {}
        # Autograd gives outputs their node after the tracer has returned them.
        self._untagged: deque[tuple[list[Tensor], Place]] = deque(maxlen=2)

    def begin(self, entry: Entry, bottom: FrameType | None = None) -> None:
        """Frames from `bottom` down belong to the live run."""
        self._entry, self._bottom = entry, bottom
        self.on_begin()

    def end(self) -> None:
        """The frame refers back to this, and to all its callers with the user's tensors."""
        self._bottom = None

    def here(self, op: str | None) -> tuple[Place, Place | None]:
        """Return this operation's place and, in backward, that of its forward operation."""
        top = sys._getframe(1)
        stop, recomputes = self._walk(top)
        # A stack that just ends may be that of one of autograd's own threads.
        node = _torch.current_node() if stop is None or stop is not self._bottom else None
        forward = None if node is None else self._place_of(node)
        around = self._entry.site if forward is None else forward.site
        site = self._locate(top, stop)
        running = running_function(top, stop)
        if running is not None and running.node_number not in self._functions:
            call_site = self._locate(running.frame.f_back, stop)
            place = self._place(running.function.__name__, call_site, around)
            place.custom = True
            self._functions[running.node_number] = place
        place = self._place(op, site, around)
        if forward is None or recomputes:
            return place, None
        if site.filename is not None and not forward.custom:
            forward = Place(op, place.site, forward.entry, forward.call_number)  # a user's hook
        return place, forward

    def is_printing(self) -> bool:
        return any(frame.f_code.co_name in ("__repr__", "__format__") for frame in self._frames())

    def helper(self) -> str | None:
        """The part of torch whose own code runs this operation, which no user can edit."""
        for frame in self._frames():
            if not is_ours(path := frame.f_code.co_filename):
                name = os.path.splitext(os.path.basename(path))[0]
                if is_users(path):
                    return None
                if not name.startswith("_") and name not in ("overrides", "eval_frame"):
                    is_grab_bag = name in ("functional", "parametrizations", "utils")
                    owner = frame.f_locals.get("self")
                    own = frame.f_code.co_name if owner is None else type(owner).__name__
                    return own.strip("_") if is_grab_bag else name
        return None

    def _frames(self) -> Iterator[FrameType]:
        return stack(sys._getframe(1), self._bottom)

    def tag_later(self, outputs: list[Tensor], place: Place) -> None:
        self._untagged.append((outputs, place))

    def tag(self) -> None:
        for outputs, place in self._untagged:
            for tensor in outputs:
                base = _torch.view_base(tensor)  # writing to a view gives its base a new node
                for node in (_node_of(tensor), None if base is None else _node_of(base)):
                    if node is not None and not isinstance(node, BackwardCFunction):
                        _metadata(node).setdefault(_KEY, place)

    def _locate(self, top: FrameType | None, stop: FrameType | None) -> Site:
        return locate(top, stop=stop)

    def _walk(self, frame: FrameType | None) -> tuple[FrameType | None, bool]:
        """Find where this stretch of the stack ends, and whether checkpointing runs it."""
        recomputes = False
        while frame and frame is not self._bottom and frame.f_code is not _torch.ENGINE_CODE:
            recomputes |= frame.f_code.co_filename == torch.utils.checkpoint.__file__
            frame = frame.f_back
        return frame, recomputes

    def _place(self, op: str | None, site: Site, around: Site) -> Place:
        line = site if site.filename is not None else around
        module = around.module if site.module is None else site.module
        number = 0 if module is None else self.calls[module]
        return Place(op, Site(line.filename, line.lineno, module), self._entry, number)

    def _place_of(self, node: Node) -> Place:
        if isinstance(node, BackwardCFunction):
            place = self._functions.get(_torch.node_number(node))
        else:
            place = _metadata(node).get(_KEY)
        return place or Place(None, Site(), self._entry)


def _metadata(node: Any) -> dict[str, Place]:
    metadata: dict[str, Place] = node.metadata
    return metadata


def _node_of(tensor: Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None  # a view that a later write has made unusable
