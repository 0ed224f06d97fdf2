"""`shmring run` leaves a program as it is, but for its loaders."""

import os
import re
import signal
import subprocess
import sys

import pytest

from shmring._cli.main import main
from tests.torch.helpers import ENVIRONMENT, python

pytestmark = pytest.mark.rest

RUN = [sys.executable, "-m", "shmring", "run"]


def run(command, folder, **environment):
    environment = {**os.environ, **ENVIRONMENT, **environment}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("start", [["my script.py"], ["-m", "my script"], ["--", "my script.py"]])
def test_the_program_sees_and_ends_as_under_python(tmp_path, start):
    (tmp_path / "my script.py").write_text(
        "import sys\n"
        "loaded = {'numpy', 'shmring', 'torch'} & {*sys.modules}\n"
        "print(sys.argv, sys.path, __name__, __file__, loaded, sys.marked)\n"
        "sys.exit(3)"
    )
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.marked = True")
    path = f"{tmp_path / 'site'}:{ENVIRONMENT['PYTHONPATH']}"
    words = [*start, "--help", "--json", "-m", "$HOME; *", ""]
    ours, theirs = (run([*c, *words], tmp_path, PYTHONPATH=path) for c in (RUN, RUN[:1]))
    assert (ours.stdout, ours.stderr, ours.returncode) == (theirs.stdout, "", 3)


def test_a_signal_reaches_the_program_and_a_command_may_be_named(tmp_path):
    code = "import os; print(os.getpid(), flush=True); os.read(0, 1)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*RUN, os.path.basename(sys.executable), "-c", code], **pipes) as program:
        assert int(program.stdout.readline()) == program.pid
        program.terminate()
        assert program.wait() == -signal.SIGTERM


@pytest.mark.parametrize("before", ["", "trap '' INT HUP; export LC_CTYPE=C;", "exec >&-;"])
def test_a_command_inherits_what_it_would_from_the_shell(tmp_path, before):
    report = (
        'echo $0; grep -E "^Sig(Ign|Blk)|^Umask|^Cpus_allowed:" /proc/self/status; ulimit -a; '
        "env | grep -v ^PYTHONPATH= | sort"
    )

    def inherited(*prefix):
        command = ["sh", "-c", f'{before} exec "$@"', "sh", *prefix, "sh", "-c", f"({report}) >&2"]
        environment = {"PATH": os.defpath, "PYTHONPATH": ENVIRONMENT["PYTHONPATH"]}
        return subprocess.run(command, env=environment, capture_output=True, check=True).stderr

    assert b"SigIgn" in inherited() and inherited(*RUN) == inherited()


@pytest.mark.parametrize("words", [[], ["-m"], ["-u", "a.py"], ["no such script.py"]])
def test_a_wrong_command_is_explained(words, capsys):
    assert main(["run", *words]) == 2
    assert capsys.readouterr().err.startswith("shmring run: error: ")


SCRIPT = """
import multiprocessing, time
from shmring.torch import DataLoader as Ours
from torch.utils.data import DataLoader

class Slow:
    def __len__(self): return 40
    def __getitem__(self, index): return time.sleep(0.01) or index

def rank():
    list(DataLoader(range(14), 2, num_workers=1))

if __name__ == "__main__":
    slow = DataLoader(Slow(), 3, num_workers=1)
    print(len([*slow, *slow]), len(list(DataLoader(Slow(), 4))))
    for _ in Ours(range(14), 1, num_workers=2):
        time.sleep(0.05)
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=rank)
        child.start()
        child.join()
    for _ in range(20):
        list(DataLoader([1]))
"""


def test_each_process_gives_its_own_loaders_verdicts(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = python(*RUN[1:], "train.py", cwd=tmp_path)
    assert done.stdout == "28 10\n"
    found = re.findall(r"process (\d+)\): (.*):\n  (\d+) batches (.*);((?:.*\n  )*.*)", done.stderr)
    verdicts = {title: (int(count), path, text) for _, title, count, path, text in found}
    assert len({pid for pid, *_ in found}) == 3 and len(found) == 12
    count, path, text = verdicts["DataLoader of range (batches of 2, 1 worker)"]
    assert (count, path) == (7, "carried by the ring")
    assert "It takes 12 batches" in text and "Bottleneck" not in text
    count, path, text = verdicts["DataLoader of Slow (batches of 3, 1 worker)"]
    assert (count, path) == (28, "carried by the ring") and "Bottleneck: workers" in text
    count, path, text = verdicts["DataLoader of Slow (batches of 4, 0 workers)"]
    assert (count, path) == (10, "not through the ring") and "raise num_workers" in text
    assert "Bottleneck: consumer" in verdicts["DataLoader of range (batches of 1, 2 workers)"][2]
    assert "13 more loaders" in done.stderr
