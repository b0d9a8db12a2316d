"""What the programs in this folder share."""

import re

TRAINING = """
    import contextlib, copy
    rank, world = start()

    def named(name, *layers):
        layers = layers or (nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        return type(name, (nn.Sequential,), {})(*layers)

    def wrapped(name, **options):
        model = DDP(named(name), **options)
        return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)

    def batches(count, width=4):
        return enumerate(torch.rand(count, world, 3, width)[:, rank], 1)

    def backward(model, batch):
        model.zero_grad()
        model(batch).square().mean().backward()

    def train(model, optimizer, count):
        for step, batch in batches(count):
            backward(model, batch)
            optimizer.step()
            yield step
"""


def by_model(job):
    """The warnings of a job that ends well, each of which is about one model."""
    assert set(job.codes) == {0}, str(job)
    reports = {re.search(r" model (\w+)", each["text"])[1]: each for each in job.reports}
    assert len(reports) == len(job.reports), str(job)
    assert {each["severity"] for each in job.reports} <= {"warning"}
    return reports


def line_of(job, text):
    lines = job.script.read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return f"program.py:{number}"
