"""Two real ranks on gloo under each trainer. Only rank 1 holds the bad sample."""

import datetime
import os

import pytest
import test_lightning as lit
import test_transformers as hf
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

import nancheck

pytestmark = pytest.mark.slow


class Started(LightningEnvironment):
    creates_processes_externally = True


class Synced(lit.Automatic):
    """A replay that repeated this collective on one rank alone would hang."""

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, sync_dist=True, prog_bar=True)
        return loss


def under_lightning(make, data, *callbacks, **options):
    strategy = DDPStrategy(cluster_environment=Started())
    options.update(strategy=strategy, devices=2, use_distributed_sampler=False)
    return lit.fitted(make(), data, *callbacks, **options)


def check_lightning(rank, precision):
    bad = 3 if rank else None
    for make in (lit.Automatic, Synced, lit.Manual):
        callback = lit.watching("skip")
        ours = under_lightning(make, lit.loader(bad), callback, precision=precision)
        (incident,) = callback.monitor.incidents
        lit.assert_named(incident, step=3)
        assert incident.rank == 1
        reference = under_lightning(make, lit.loader(without=[3]), precision=precision)
        assert lit.state(ours) == lit.state(reference)

    options = {"precision": precision, "accumulate_grad_batches": 2}
    with pytest.raises(nancheck.NonFiniteError) as caught:
        under_lightning(lit.Automatic, lit.loader(2 if rank else None), lit.watching(), **options)
    lit.assert_named(caught.value.incident, step=1)


def check_transformers(rank, precision):
    options = {"precision": precision, "ddp_backend": "gloo"}
    callback = hf.watching("skip")
    ours = hf.trained(hf.dataset(bad=3), callback, **options)  # the ranks take batches in turn
    (incident,) = callback.monitor.incidents
    hf.assert_named(incident, step=1)
    assert incident.rank == 1
    assert hf.state_of(ours) == hf.state_of(hf.trained(hf.dataset(without=[2, 3]), **options))


def worker(rank, store):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", patience, rank=rank, world_size=2)
    for check in (check_transformers, check_lightning):
        for precision in ("float16", "bfloat16"):
            check(rank, precision)
    dist.destroy_process_group()


def test_ranks_name_the_same_sample_and_skip_together(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
