"""A program or a state from any release still works, and gives the same batches."""

import json
from pathlib import Path

import pytest

from tests.released import observe, observe_second, observe_third

pytestmark = pytest.mark.rest

UNDOCUMENTED_MODULES = ("shmring.cli.", "shmring.loader.", "shmring.pipeline.", "shmring.tuning.")


def released(name):
    return json.loads((Path(__file__).parent / f"{name}.json").read_text())


def list_observations(topic):
    releases = released(topic), released("second")[topic], released("third")[topic]
    return [item for release in releases for item in release.items()]


def accepts(parameters, released_parameters):
    """Whether every call that was valid still is, and means the same."""
    required = {name for name, _, default in released_parameters if default is None}
    # A parameter that was required may have gained a default.
    parameters = [[name, kind, None if name in required else d] for name, kind, d in parameters]
    positional = [p for p in released_parameters if p[1].startswith("POSITIONAL")]
    added = [p for p in parameters if p not in released_parameters]
    return (
        parameters[: len(positional)] == positional
        and all(parameter in parameters for parameter in released_parameters)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_every_name_and_argument_is_kept():
    now = observe_second.names()
    changed = [
        name
        for name, parameters in list_observations("names")
        if not name.startswith(UNDOCUMENTED_MODULES)
        and (name not in now or not accepts(now[name], parameters))
    ]
    assert changed == []


def test_every_flag_is_kept():
    now = observe_second.flags()
    for command, flags in list_observations("flags"):
        assert set(flags) <= set(now[command]), command


@pytest.mark.parametrize("case", released("states"))
def test_saved_state_gives_the_same_batches(case):
    for saved in released("states")[case]:
        assert observe.following(case, json.dumps(saved["state"])) == saved["digest"]


@pytest.mark.parametrize("case", released("draws"))
def test_seed_gives_the_same_order_and_draws(case):
    assert observe.draws(case) == released("draws")[case]


@pytest.mark.parametrize("case", released("second")["states"])
def test_state_of_the_second_release_gives_the_same_batches(case):
    for saved in released("second")["states"][case]:
        assert observe_second.following(case, saved["state"]) == saved["digest"]


@pytest.mark.parametrize("case", observe_second.DRAWS)
def test_seed_gives_the_same_tokens(case):
    assert observe.digest(observe_second.DRAWS[case]()) == released("second")["draws"][case]


@pytest.mark.parametrize("case", released("third")["states"])
def test_state_of_the_third_release_gives_the_same_batches(case):
    for saved in released("third")["states"][case]:
        assert observe_third.digest_remaining_batches(case, saved["state"]) == saved["digest"]
