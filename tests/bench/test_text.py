from dataclasses import replace

import numpy as np
import pytest

from shmring._cli.benchmark import runner
from shmring._cli.benchmark.model import WrongData

pytestmark = pytest.mark.rest


@pytest.fixture
def text(script, monkeypatch, tmp_path):
    """bench/text.py, with few documents."""
    monkeypatch.setattr(script("data_files"), "CACHE", tmp_path)
    monkeypatch.setattr(module := script("text"), "DOCUMENTS", 200)
    module.lengths_and_noise.cache_clear()
    yield module
    module.lengths_and_noise.cache_clear()


def test_the_row_runs_and_its_check_notices_wrong_padding(text):
    [workload] = text.WORKLOADS
    workload = replace(workload, contenders=workload.contenders[:3], warm_batches=1)
    [(_, record)] = runner.run([workload], seconds=0.02, repeats=1)
    assert [entry["status"] for entry in record["contenders"].values()] == ["ok"] * 3
    batch = text.collate([text.document(0), text.document(1)])
    text.check(None, batch, 0)
    with pytest.raises(WrongData):
        text.check(None, {**batch, "labels": np.maximum(batch["labels"], 0)}, 0)


def test_the_plans_are_measured(script, capsys):
    script("text_plans").main(["--documents=20000"])
    printed = capsys.readouterr().out
    assert "Planning 2,000 documents" in printed and printed.count("Packed(split=True)") == 3
