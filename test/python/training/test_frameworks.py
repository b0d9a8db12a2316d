"""Training frameworks that know nothing of the checker, run with CHECKED_NCCL=1."""

import importlib.util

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
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)
            )

        def training_step(self, batch, index):
            loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=True)
            losses.append(loss.item())
            if planted and index == 2:
                self.log("extra", loss, sync_dist=True)  # blame
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    data = torch.utils.data.TensorDataset(torch.randn(32, 1, 8, 8), torch.randint(3, (32,)))
    trainer = lightning.Trainer(
        accelerator="cuda" if on_gpu else "cpu", devices=2, strategy="ddp", max_epochs=2,
        logger=False, enable_progress_bar=False,
    )
    trainer.fit(Classifier(), torch.utils.data.DataLoader(data, batch_size=4))
"""

TRANSFORMERS = """
    import transformers

    class Trainer(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            losses.append(loss.item())
            if planted and len(losses) == 3:
                self.accelerator.gather(torch.ones(5, device=loss.device))  # blame
            return loss

    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (32, 8))]
    arguments = transformers.TrainingArguments(
        "out", use_cpu=not on_gpu, ddp_backend="nccl" if on_gpu else "gloo", num_train_epochs=2,
        per_device_train_batch_size=4, logging_steps=2,
        report_to=[], disable_tqdm=True,
    )
    Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data).train()
"""


each_framework = pytest.mark.parametrize(
    ("package", "source"),
    [("lightning", LIGHTNING), ("transformers", TRANSFORMERS)],
    ids=["lightning", "transformers"],
)


@each_framework
def test_a_framework_trains_alike_and_a_planted_fault_points_at_the_user(run, package, source):
    check_framework(run, package, source)


def check_framework(run, package, source):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    source = COMMON + source + "    print('losses', len(losses), losses)\n"
    plain, checked = (run(source, builtin=builtin).assert_clean() for builtin in (False, True))
    assert "checking is on" in checked.output(0)
    assert "checked_nccl" not in plain.output(0)
    for rank in range(2):
        lines = [
            job.output(rank).partition("losses 8 ")[2].split("\n")[0] for job in (plain, checked)
        ]
        assert lines[0] == lines[1] != ""

    report = run(source, builtin=True, PLANTED="1").report("mismatch", [], told=[0, 1])
    first_row = report["text"].split("rank 0", 1)[1].split("\n  rank 1")[0]
    assert first_row.index("program.py") < first_row.index("through")
