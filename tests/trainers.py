"""What two ranks on gloo do under each trainer, for stacks.py. Only rank 1 holds the bad sample."""

import pytest
import test_lightning as lit
import test_transformers as hf
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

import nancheck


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

    # DDP runs `training_step` as the model's call, and that makes no bad batch a fault of forward.
    data, callback = lit.loader(), lit.watching("skip")
    data.dataset[5][0] = lit.NAN if rank else 0.0
    under_lightning(lit.Automatic, data, callback, precision=precision)
    assert [incident.phase for incident in callback.monitor.incidents] == ["input"]


def check_transformers(rank, precision):
    options = {"precision": precision, "ddp_backend": "gloo"}
    callback = hf.watching("skip")
    ours = hf.trained(hf.dataset(bad=3), callback, **options)  # the ranks take batches in turn
    (incident,) = callback.monitor.incidents
    hf.assert_named(incident, step=1)
    assert incident.rank == 1
    assert hf.state_of(ours) == hf.state_of(hf.trained(hf.dataset(without=[2, 3]), **options))
