"""A worker's side: it starts each pass from a saved state, and reports the state after a batch."""

import pickle
from collections.abc import Iterator
from typing import Any

from shmring._batch import pickling
from shmring._batch.writer import SlotWriter
from shmring._engine.records import Result, StreamReport, Task
from shmring._engine.rows import RowLoop
from shmring._loader.loaded_states import forget_loaded_state
from shmring._loader.state import has_state
from shmring.torch._producer import PassDetails, TorchProducer
from shmring.torch._stateful.samplers import State, load_into


def holds_no_state(state: State) -> bool:
    """Whether neither the dataset nor its iterator had one to give."""
    iterator_state = (state["fetcher_state"] or {}).get("dataset_iter_state")
    return state["dataset_state"] is None and iterator_state is None


class StatefulProducer(TorchProducer):
    """A pass begins with a task that has `begins_pass`, and loads nothing."""

    _iterator: Iterator[Any] | None = None  # Unlike `_items`, it stays after its end.
    # A stream's loaded state, until its first item is read. Until then, the `state_dict` of many
    # streams still gives their old state.
    _loaded: State | None = None
    _is_resumed_pass = False

    def begin_pass(self, saved: State | None) -> None:
        """The dataset's state is loaded before `iter()`, and the iterator's after it."""
        self._leave_resumed_pass()
        load_into(self.dataset, saved and saved["dataset_state"])
        if self.iterable:
            self._items = self._iterator = iter(self.dataset)
            if saved and not holds_no_state(saved):
                load_into(self._iterator, saved["fetcher_state"]["dataset_iter_state"])
                self._loaded, self._is_resumed_pass = saved, True
                if saved["fetcher_state"]["fetcher_ended"]:
                    self._stay_ended(saved)

    def fetch(self, task: Task, rows: RowLoop) -> tuple[Any, int]:
        try:
            return super().fetch(task, rows)
        finally:
            self._loaded = None
            if self._items is None:
                self._leave_resumed_pass()

    def state(self) -> State:
        """It may share parts with the dataset, so copy or pickle it at once."""
        state: State = {"dataset_state": None, "fetcher_state": None}
        if self._loaded is not None:
            return {name: self._loaded[name] for name in state}
        if self.iterable:
            iterator: Any = self._iterator
            state["fetcher_state"] = {
                "dataset_iter_state": iterator.state_dict() if has_state(iterator) else None,
                "fetcher_ended": self._items is None,
            }
        if self._iterator is not self.dataset and has_state(self.dataset):
            state["dataset_state"] = self.dataset.state_dict()
        return state

    def run(self, task: Task, writer: SlotWriter, rows: RowLoop) -> Result:
        details: PassDetails = task.details
        try:
            if not details.begins_pass or self._start_failure is not None:
                result = super().run(task, writer, rows)
            else:
                result, saved, self._epoch = Result("empty"), details.saved_state, task.epoch
                self._seed_datapipe(details.datapipe_seed)
                self.begin_pass(None if saved is None else pickle.loads(saved))
            if result.outcome == "error" or not (details.reports_state or result.outcome == "end"):
                return result
            state = pickling.dumps({"worker_id": self.worker, **self.state()})
            return result._replace(stream=StreamReport(self._items is None, state))
        except Exception:
            return Result("error", failure=self._failure(""))

    def stop(self) -> None:
        self._items = self._iterator = None

    def _open(self) -> None:
        """Nothing to do here, since `begin_pass` calls `iter()`."""

    def _leave_resumed_pass(self) -> None:
        if self._is_resumed_pass:
            self._loaded, self._is_resumed_pass = None, False
            forget_loaded_state(self.dataset)

    def _stay_ended(self, saved: State) -> None:
        """Keep a stream that had ended when it was saved from giving more items.

        Many datasets apply a loaded state only once they are read, so a worker reads one item. If
        one comes, the dataset had reset itself at its end, and the state is loaded again.
        """
        items, self._items = self._items, None
        if self.worker is not None and items is not None and next(items, self) is not self:
            load_into(self.dataset, saved["dataset_state"])
            load_into(items, saved["fetcher_state"]["dataset_iter_state"])
