import contextlib
import math
import os
import re
import signal
import subprocess
import sys

import pytest

from shmring._os.usage import descendants
from tests.torch.helpers import ENVIRONMENT, ROOT

pytestmark = pytest.mark.programs


def torchrun(ranks, example, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [ROOT / "examples" / example, *arguments]
    return [sys.executable, *launcher, f"--nproc-per-node={ranks}", *script]


@contextlib.contextmanager
def running(command):
    """Yields its lines. Leaving the block kills the launcher and all under it."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env={**os.environ, **ENVIRONMENT}
    ) as process:
        try:
            yield process.stdout
        finally:
            for pid in [process.pid, *descendants(process.pid)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def pretraining(ranks, folder):
    """Yields each step with its loss."""
    with running(
        torchrun(ranks, "pretrain_lm.py", folder, "--steps=60", "--save-every=5")
    ) as lines:
        found = (re.fullmatch(r"step (\d+): loss (.*)\n", line) for line in lines)
        yield ((int(line[1]), float(line[2])) for line in found if line)


def fine_tune(ranks, folder, *arguments):
    """Each step's epoch, number of texts and loss."""
    with running(torchrun(ranks, "finetune_lm.py", folder, "--epochs=2", *arguments)) as lines:
        found = re.findall(r"epoch (\d+): (\d+) texts, loss (.*)", lines.read())
    return [(int(epoch), int(texts), float(loss)) for epoch, texts, loss in found]


@pytest.mark.timeout(300)
def test_a_killed_run_resumes_on_another_world_size_with_the_same_losses(tmp_path):
    with pretraining(1, tmp_path / "unbroken") as steps:
        unbroken = dict(steps)
    with pretraining(2, tmp_path / "killed") as steps:
        before = dict([next(steps), next(steps)])
    with pretraining(1, tmp_path / "killed") as steps:
        after = dict(steps)
    assert min(after) > 10 and max(after) == 60 and unbroken[60] < unbroken[5]
    for step, loss in (before | after).items():
        assert loss == pytest.approx(unbroken[step], abs=0.002), step


@pytest.mark.timeout(300)
def test_fine_tuning_from_parquet_resumes_on_another_world_size_with_each_text_once(tmp_path):
    before, after = fine_tune(2, tmp_path, "--stop-after=7"), fine_tune(1, tmp_path)
    assert len(before) == 7 and after[0][0] == 0
    for epoch in 0, 1:
        assert sum(texts for e, texts, _ in before + after if e == epoch) == 400
    assert before[0][2] == pytest.approx(math.log(256), abs=0.1)  # A token's mean, over all ranks.
    assert after[-1][2] < after[0][2] < before[0][2] - 0.5
