"""Removes each wait from the transfer code in turn, and shows that a test then fails.

The waits are found by what they call, so the code around them can be renamed and moved freely.
"""

import ast
import importlib
import inspect
import re
import threading
import types

import pytest

from shmring._output.copier import Copier
from tests.output import test_ordering as ordering
from tests.output import test_pinned as pinned
from tests.output.scenarios import without_timing
from tests.support import wait_until

pytestmark = pytest.mark.rest

MODULES = ("copier", "cuda", "cupy_backend", "pinned", "torch_backend", "transfer", "upload")
# The last name of a call that waits, for a stream, an event, a thread or a lock.
WAITING = re.compile(r"_?wait(_\w+)?|synchronize|keep_for|record_stream|join|acquire")

EVERY_BYTE = ordering.test_every_byte_arrives
RELEASED = ordering.test_slots_are_not_released_under_the_staging_thread
# Each test with its arguments. They are tried in this order, until one fails.
TESTS = [
    *(
        (EVERY_BYTE, (backend, "register", schedule))
        for backend in ("torch", "cupy")
        for schedule in ("copies late", "copies early", "late")
    ),
    (ordering.test_staged_batch_is_whole_before_it_is_sent, ()),
    (ordering.test_closed_uploader_leaves_no_copy_running, ()),
    (RELEASED, (False,)),
    (RELEASED, (True,)),
    (pinned.test_batch_is_whole_at_hand_over, ()),
    (ordering.test_batch_taken_just_before_a_break_stays_right, ("torch",)),
    (ordering.test_array_made_while_rebuilding_an_object_is_not_overwritten, ()),
    (ordering.test_device_memory_is_bounded_behind_a_slow_step, ()),
    # These come last, since they leave registering slow.
    (ordering.test_registration_reports_its_own_outcome, ()),
    (ordering.test_interrupted_registration_is_undone, ()),
]


def waits_in(name):
    """Each wait's label, with the module, its tree, and the class, method and statement."""
    module, found = importlib.import_module(f"shmring._output.{name}"), {}
    tree = ast.parse(inspect.getsource(module))
    for owner in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        for method in (node for node in owner.body if isinstance(node, ast.FunctionDef)):
            for statement in ast.walk(method):
                if isinstance(statement, ast.Expr) and is_wait(statement.value, method):
                    label = f"{name}:{statement.lineno} {ast.unparse(statement.value.func)}"
                    found[label] = module, tree, owner, method, statement
    return found


def is_wait(expression, method):
    if not isinstance(expression, ast.Call):
        return False
    called = ast.unparse(expression.func).rpartition(".")[2]
    # The way to wait for the copier is to close it.
    return WAITING.fullmatch(called) or (called == "close" and WAITING.fullmatch(method.name))


WAITS = [label for name in MODULES for label in waits_in(name)]


def remove(label, patch):
    module, tree, owner, method, statement = waits_in(label.partition(":")[0])[label]
    statement.value = ast.copy_location(ast.Constant(None), statement.value)
    code = compile(tree, module.__file__, "exec")
    for name in (owner.name, method.name):
        code = next(
            c for c in code.co_consts if isinstance(c, types.CodeType) and c.co_name == name
        )
    patch.setattr(getattr(getattr(module, owner.name), method.name), "__code__", code)


def fails_without(label, cuda, test, arguments):
    copiers, create, failed = [], Copier.__init__, False
    cuda.schedule, cuda.registrations = "late", 0
    with pytest.MonkeyPatch.context() as mutation, pytest.MonkeyPatch.context() as patch:
        if label is not None:
            remove(label, mutation)
        without_timing(mutation)
        mutation.setattr(Copier, "__init__", lambda self: copiers.append(self) or create(self))
        fixtures = (cuda, patch) if "monkeypatch" in inspect.signature(test).parameters else (cuda,)
        try:
            test(*fixtures, *arguments)
        except AssertionError, pytest.fail.Exception:
            failed = True
    for copier in copiers:
        copier.close()
    wait_until(lambda: not any(t.name.startswith("shmring-") for t in threading.enumerate()))
    cuda.synchronize()
    cuda.violations.clear()
    cuda.registered.clear()
    return failed


def test_the_search_finds_the_waits():
    assert len(WAITS) >= 23


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("label", WAITS)
def test_removing_a_wait_fails_a_test(cuda, label):
    assert any(fails_without(label, cuda, test, arguments) for test, arguments in TESTS)


def test_the_tests_pass_with_every_wait(cuda):
    assert [test for test in TESTS if fails_without(None, cuda, *test)] == []
