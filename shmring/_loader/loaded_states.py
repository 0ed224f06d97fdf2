"""What to allow for, in a dataset that holds Hugging Face's streams, when its state is loaded."""

from typing import Any

from shmring._compat import datasets
from shmring._loader.contents import instances_in


def load_state(dataset: Any, state: object) -> None:
    """Load a position, and leave the epoch to the loader."""
    streams = instances_in(dataset, object) if datasets.is_imported() else []
    with datasets.preserve_epochs(streams):
        dataset.load_state_dict(state)


def forget_loaded_state(dataset: Any) -> None:
    """So that the next pass does not begin at that state too."""
    if datasets.is_imported():
        datasets.forget_loaded_states(instances_in(dataset, object))


def state_is_known_to_lose_items(dataset: Any) -> bool:
    return datasets.is_imported() and datasets.may_have_shuffle_buffer(
        instances_in(dataset, object)
    )
