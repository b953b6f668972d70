"""Runs the CPU's backward passes on one other thread, as autograd does a GPU's."""

import _thread
from concurrent.futures import Future
from queue import SimpleQueue

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def _serve(run, orders):
    for result, modes, args, kwargs in iter(orders.get, None):
        for mode in modes:
            torch._C._push_on_torch_dispatch_stack(mode)
        try:
            result.set_result(run(*args, **kwargs))
        except BaseException as error:
            result.set_exception(error)
        for _ in modes:
            torch._C._pop_torch_dispatch_stack(None)


# The real thread has no Python frame, so this one must not pass for the user's.
_serve.__code__ = _serve.__code__.replace(co_filename="<frozen autograd>")


class Engine:
    def __init__(self, engine):
        self._engine, self._orders = engine, SimpleQueue()
        _thread.start_new_thread(_serve, (engine.run_backward, self._orders))

    def __getattr__(self, name):
        is_nested = torch._C._current_graph_task_id() != -1
        if name == "run_backward" and torch.autograd.is_multithreading_enabled() and not is_nested:
            return self._hand_over
        return getattr(self._engine, name)

    def _hand_over(self, *args, **kwargs):
        self._orders.put((result := Future(), _get_current_dispatch_mode_stack(), args, kwargs))
        return result.result()

    def stop(self):
        self._orders.put(None)
