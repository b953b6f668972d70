"""SyncBatchNorm's five kernels exist only for GPUs. With these, all else of it runs on a CPU."""

import contextlib
import functools
import sys
from unittest import mock

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def stats(x, eps):
    return x.mean(0), (x.var(0, correction=0) + eps).rsqrt()


def gather_stats_with_counts(x, means, scales, running_mean, running_var, momentum, eps, counts):
    shares, total = counts[:, None] / counts.sum(), counts.sum()
    mean = (shares * means).sum(0)
    variance = (shares * (scales**-2 - eps + (means - mean) ** 2)).sum(0)
    running_mean.data.lerp_(mean, momentum)
    running_var.data.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def elemt(x, weight, bias, mean, scale, eps):
    return (x - mean) * scale * weight + bias


def backward_reduce(gradient, x, mean, scale, *_):
    centred = (gradient * (x - mean)).sum(0)
    return gradient.sum(0), centred, centred * scale, gradient.sum(0)


def backward_elemt(gradient, x, mean, scale, weight, total, centred, counts):
    spread = (total + (x - mean) * scale**2 * centred) / counts.sum()
    return (gradient - spread) * scale * weight


@functools.cache
def kernels():
    library = torch.library.Library("aten", "IMPL")
    for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt):
        library.impl(f"batch_norm_{kernel.__name__}", kernel, "CPU")
    return library


@contextlib.contextmanager
def allowed_on_the_host():
    def backend(real=torch._C._get_privateuse1_backend_name):
        return "cpu" if sys._getframe(1).f_code is nn.SyncBatchNorm.forward.__code__ else real()

    kernels()
    with (
        mock.patch.object(torch._C, "_get_privateuse1_backend_name", backend),
        mock.patch.object(DistributedDataParallel, "_passing_sync_batchnorm_handle"),
    ):
        yield
