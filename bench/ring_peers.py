"""Four ways to pass arrays from one process to another, behind one interface.

A channel is made before the fork. `sender()` gives `send(fill)`, which has `fill(array)` write the
item wherever that channel wants it, and then hands it over. `receiver()` yields the arrays.
Receivers sleep while they wait, and senders wait when `depth` items are unread.
"""

import ctypes
import multiprocessing
import secrets

import numpy as np

from shmring import Field, Ring


class RingChannel:
    def __init__(self, size, depth):
        self.ring = Ring(slots=depth, spec=[Field(size, "uint8")])

    def sender(self):
        def send(fill):
            with self.ring.write() as out:
                fill(out[0])

        return send

    def receiver(self):
        return (array for (array,) in self.ring.reader())


class CopyingRingChannel:
    def __init__(self, size, depth):
        self.ring, self.array = Ring(slots=depth), np.zeros(size, np.uint8)

    def sender(self):
        def send(fill):
            fill(self.array)
            self.ring.put(self.array)

        return send

    def receiver(self):
        return self.ring.reader()


class QueueChannel:
    def __init__(self, size, depth):
        self.size, self.queue = size, multiprocessing.get_context("fork").Queue(depth)

    def sender(self):
        def send(fill):
            fill(array := np.empty(self.size, np.uint8))  # A thread pickles it later.
            self.queue.put(array)

        return send

    def receiver(self):
        while True:
            yield self.queue.get()


class ZmqChannel:
    def __init__(self, size, depth):
        self.size, self.depth, self.address = size, depth, f"ipc://@{secrets.token_hex(8)}"

    def socket(self, kind):
        import zmq

        socket = zmq.Context.instance().socket(getattr(zmq, kind))
        socket.hwm, socket.linger = self.depth, 0
        return socket

    def sender(self):
        socket = self.socket("PUSH")
        socket.connect(self.address)

        def send(fill):
            fill(array := np.empty(self.size, np.uint8))
            socket.send(array, copy=False)

        return send

    def receiver(self):
        socket, is_small = self.socket("PULL"), self.size < 1 << 16
        socket.bind(self.address)
        while True:
            yield np.frombuffer(socket.recv(copy=is_small), np.uint8)


class IceoryxChannel:
    def __init__(self, size, depth):
        self.size, self.depth, self.name = size, depth, secrets.token_hex(8)
        self.subscribed = multiprocessing.get_context("fork").Event()

    def services(self):
        import iceoryx2 as iox

        self.node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
        name = iox.ServiceName.new(self.name)
        builder = self.node.service_builder(name).publish_subscribe(iox.Slice[ctypes.c_uint8])
        builder = builder.enable_safe_overflow(False).subscriber_max_buffer_size(self.depth)
        items = builder.max_subscribers(1).max_publishers(1).open_or_create()
        return items, self.node.service_builder(name).event().open_or_create()

    def sender(self):
        self.subscribed.wait()  # It keeps nothing for a later subscriber.
        items, events = self.services()
        publisher = items.publisher_builder().initial_max_slice_len(self.size).create()
        notifier = events.notifier_builder().create()

        def send(fill):
            sample = publisher.loan_slice_uninit(self.size)
            fill(np.frombuffer(sample.payload().as_memory_view(), np.uint8))
            sample.assume_init().send()
            notifier.notify()

        return send

    def receiver(self):
        items, events = self.services()
        subscriber = items.subscriber_builder().create()
        listener = events.listener_builder().create()
        self.subscribed.set()
        while True:
            if (sample := subscriber.receive()) is None:
                listener.blocking_wait()
            else:
                yield np.frombuffer(sample.payload().as_memory_view(), np.uint8)
