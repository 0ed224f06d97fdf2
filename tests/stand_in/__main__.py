"""`python -m tests.stand_in` runs every test that needs CUDA, over the stand-in.

With `-m MODULE`, `-c CODE` or `SCRIPT`, and their arguments, it runs that in their place.
"""

import runpy
import sys
from pathlib import Path

from tests import stand_in


class OnlyCuda:
    """A pytest plugin. `make test` has the other tests of the same files."""

    def pytest_collection_modifyitems(self, items):
        items[:] = [
            item for item in items if "cuda" in item.fixturenames or item.get_closest_marker("gpu")
        ]

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line("These ran over a stand-in for the CUDA runtime, on no GPU.")


def run_tests():
    import pytest

    # Collecting every file would import every framework.
    files = [
        str(path)
        for path in sorted(Path(__file__).parents[1].glob("**/test_*.py"))
        if path.parent.name in ("output", "gpu")
        or any(sign in path.read_text() for sign in ("tests.output.simulator", "mark.gpu"))
    ]
    return pytest.main(files, plugins=[OnlyCuda()])


stand_in.install()
arguments = sys.argv[1:]
if not arguments:
    sys.exit(run_tests())
elif arguments[0] == "-c":
    names = {"__name__": "__main__"}  # What the code leaves here lives until the exit.
    exec(arguments[1], names)
elif arguments[0] == "-m":
    sys.argv = arguments[1:]
    runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
else:
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")
