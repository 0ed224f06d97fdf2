import random
from collections import deque

import numpy as np
import pytest

from shmring import RingLoader
from shmring._slots.channel import CAPACITY, Channel

pytestmark = pytest.mark.light


def two_ends():
    sender = Channel()
    return sender, Channel(sender._segment)


def test_messages_of_any_length_arrive_whole_and_in_order():
    (sender, receiver), draw, unread = two_ends(), random.Random(0), deque()
    for _ in range(5000):
        if len(unread) < CAPACITY and draw.random() < 0.52:
            unread.append(draw.randbytes(draw.choice([0, 1, 495, 496, 497, 3000, 70_000])))
            sender.send(unread[-1])
        else:
            assert receiver.receive() == (unread.popleft() if unread else None)
    sender.close()


def test_memory_is_bounded_by_what_is_unread_though_the_channel_never_empties():
    (sender, receiver), message = two_ends(), bytes(100_000)
    sender.send(message)
    for _ in range(1000):
        sender.send(message)
        receiver.receive()
    assert len(message) < sender.grown_bytes() < 5 * len(message)
    sender.close()


class Stateful:
    """Its state goes back with every batch."""

    def __iter__(self):
        return iter(range(300))

    def state_dict(self):
        return {"buffer": np.zeros(1 << 20, np.uint8)}

    def load_state_dict(self, state):
        pass


def test_stats_count_the_memory_of_messages():
    with RingLoader(Stateful(), 1, num_workers=1, prefetch=2) as loader:
        assert len(list(loader)) == 300
        assert 1 << 20 < loader.stats().ring_bytes < 8 << 20


def test_a_message_that_is_taken_back_never_arrives():
    sender, receiver = two_ends()
    for message in (b"first", bytes(5000), b"third"):
        sender.send(message)
    assert receiver.receive() == b"first"
    assert [sender.take_back() for _ in range(3)] == [True, True, False]
    sender.send(b"fourth")
    assert [receiver.receive(), receiver.receive()] == [b"fourth", None]
    sender.close()
