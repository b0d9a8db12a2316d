"""Training frameworks that know nothing of the checker, run with CHECKED_NCCL=1."""

import importlib.util
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.full_only

QUICK_EXIT = True

COMMON = """
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    on_gpu = os.getenv("DEVICE") == "cuda"
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
    torch.manual_seed(0)
    losses = []
    planted = os.getenv("PLANTED") and os.environ["RANK"] == "0"
"""

LIGHTNING = """
    import lightning, torchmetrics
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar

    class Bar(TQDMProgressBar):  # On rank 0 alone, it is the first to read an epoch's values.
        def get_metrics(self, *args):
            return super().get_metrics(*args)

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)
            )
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

        def training_step(self, batch, index):
            scores = self.net(batch[0])
            loss = nn.functional.cross_entropy(scores, batch[1])
            self.log("loss", loss, sync_dist=True, on_epoch=True, prog_bar=True)
            self.accuracy(scores, batch[1])
            self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
            losses.append(loss.item())
            if planted and index == 2:
                self.log("extra", loss, sync_dist=True)  # blame
            return loss

        def validation_step(self, batch, index):
            self.log_dict({"mean": self.net(batch[0]).mean(), "index": 1.0 * index}, sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    data = torch.utils.data.TensorDataset(torch.randn(32, 1, 8, 8), torch.randint(3, (32,)))
    loader = torch.utils.data.DataLoader(data, batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cuda" if on_gpu else "cpu", devices=2, strategy="ddp", max_epochs=2,
        logger=False, callbacks=[Bar(), EarlyStopping("mean"), ModelCheckpoint(monitor="mean")],
    )
    trainer.fit(Classifier(), loader, loader)
"""

TRANSFORMERS = """
    import transformers

    class Trainer(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            losses.append(loss.item())
            self.control.should_training_stop |= bool(planted and len(losses) == 3)
            return loss

    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (32, 8))]
    arguments = transformers.TrainingArguments(
        "out", use_cpu=not on_gpu, ddp_backend="nccl" if on_gpu else "gloo", num_train_epochs=2,
        per_device_train_batch_size=4, logging_steps=2, eval_strategy="epoch",
        report_to=[], disable_tqdm=True,
    )
    model = transformers.GPT2LMHeadModel(config)
    Trainer(model, arguments, train_dataset=data, eval_dataset=data).train()  # blame
"""

SAID = {
    "lightning": [
        'logged value "extra"',
        "through lightning/fabric/",
        "`if planted and index == 2`",
    ],
    "transformers": ["where the stacks part", "transformers/trainer.py"],
}

each_framework = pytest.mark.parametrize(
    ("package", "source"),
    [("lightning", LIGHTNING), ("transformers", TRANSFORMERS)],
    ids=["lightning", "transformers"],
)


@each_framework
@pytest.mark.extended
def test_a_framework_trains_alike_and_a_planted_fault_points_at_the_user(run, package, source):
    check_framework(run, package, source)


def check_framework(run, package, source):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    source = COMMON + source + "    print('losses', len(losses), losses)\n"
    plain = run(source, builtin=False).assert_clean()
    checked = run(source, builtin=True, CHECKED_NCCL_CALLSITES="error").assert_clean()
    assert "checking is on" in checked.output(0)
    assert "checked_nccl" not in plain.output(0)
    for rank in range(2):
        lines = [
            job.output(rank).partition("losses 8 ")[2].split("\n")[0] for job in (plain, checked)
        ]
        assert lines[0] == lines[1] != ""

    planted = run(source, builtin=True, PLANTED="1", CHECKED_NCCL_CALLSITES="error")
    planted.report("callsite|mismatch", [], SAID[package], told=[0, 1])


LONG_LIGHTNING = """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 1)

        def training_step(self, batch, index):
            self.net.bias.data += bool(planted and self.global_step == 20)
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, accumulate_grad_batches=2,
        logger=False, enable_checkpointing=False, enable_progress_bar=False,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(160, 4)))
"""


@pytest.mark.extended
def test_lightning_with_accumulation_is_compared_and_only_a_planted_fault_is_told(run):
    if importlib.util.find_spec("lightning") is None:
        pytest.skip("lightning is not installed")
    run(COMMON + LONG_LIGHTNING, builtin=True).assert_clean()
    job = run(COMMON + LONG_LIGHTNING, builtin=True, PLANTED="1")
    job.report("divergence", [], ["net.bias", "after step 32", "equal after step 16"], told=[0])


DEEPSPEED = """
    sys.path.append(os.environ["DEEPSPEED"])
    import deepspeed

    # That op would be compiled first, and take the place of Gloo.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    for stage in (1, 2, 3):
        net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        config = {
            "train_micro_batch_size_per_gpu": 3,
            "gradient_accumulation_steps": 2,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        }
        optimizer = torch.optim.Adam(net.parameters())
        engine, *_ = deepspeed.initialize(None, net, optimizer, config=config)
        for batch in torch.rand(70, 2, 3, 4)[:, dist.get_rank()]:
            loss = engine(batch).square().mean()
            engine.backward(loss)
            engine.step()
        losses.append(loss.item())
    print("losses", losses)
    finish()
"""


@pytest.mark.extended
def test_deepspeed_zero_trains_alike(run):
    if not (folder := Path(sys.prefix, "deepspeed")).exists():
        pytest.skip("deepspeed is not installed")
    plain, checked = (
        run(COMMON + DEEPSPEED, builtin=on, DEEPSPEED=str(folder), DS_ACCELERATOR="cpu")
        for on in (False, True)
    )
    assert "checking is on" in checked.output(0)
    losses = [job.assert_clean().output(1).split("losses [")[1] for job in (plain, checked)]
    assert losses[0].partition("]")[0] == losses[1].partition("]")[0]


def test_values_that_are_mixed_by_their_order_get_a_warning_with_their_names(run):
    if importlib.util.find_spec("lightning") is None:
        pytest.skip("lightning is not installed")
    source = """
    import lightning, torchmetrics

    rank = int(os.environ["RANK"])
    def in_order(*items):
        return items[::-1] if rank else items

    class Model(lightning.LightningModule):
        def validation_step(self, batch, index):
            for name in in_order("loss", "tokens"):
                self.log(name, 1.0, sync_dist=True)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
    model = Model()
    trainer.validate(model, torch.utils.data.DataLoader(range(4)))
    metrics = torchmetrics.MetricCollection({"a": torchmetrics.SumMetric()})
    metrics.add_metrics({"c" if rank else "b": torchmetrics.SumMetric()})
    metrics.update(1.0)
    metrics.compute()
    for metric in in_order(torchmetrics.MinMetric(), torchmetrics.MaxMetric()):
        metric.update(1.0)
        metric.compute()
    finish()
    """
    job = run(COMMON + source, builtin=True)
    assert job.codes == [0, 0], str(job)
    assert {(report["kind"], report["severity"]) for report in job.reports} == {
        ("callsite", "warning")
    }
    assert sorted(report["text"].split("name: ")[1].split("\n")[0] for report in job.reports) == [
        '"MinMetric" on rank 0, "MaxMetric" on rank 1',
        '"b" on rank 0, "c" on rank 1',
        '"loss" on rank 0, "tokens" on rank 1',
    ]
