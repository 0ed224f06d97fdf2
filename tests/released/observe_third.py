"""What the third release, e3cd69c, added to what a program can observe.

`third.json` holds these observations of that release. Never regenerate it.
"""

import json

import numpy as np

from shmring import RingLoader, data
from tests.loader.resume.support import train
from tests.released import observe, observe_second

DOCUMENTS = [np.arange(index, index + 1 + index * 7 % 11) for index in range(40)]
LENGTHS = [len(document) for document in DOCUMENTS]


def collate_padded(documents):
    return [data.pad(documents)]


def collate_packed(rows):
    return [np.stack([row[name] for row in rows]) for name in sorted(rows[0])]


def create_bucket_loader(**options):
    buckets = data.Buckets(LENGTHS, 32)
    return RingLoader(DOCUMENTS, batch_sampler=buckets, collate_fn=collate_padded, **options)


def create_packed_loader(split=False, **options):
    packed = data.Packed(DOCUMENTS, 16, split=split, lengths=LENGTHS)
    return RingLoader(packed, 2, shuffle=True, collate_fn=collate_packed, **options)


ORDERS = {
    "buckets": (create_bucket_loader, {}),
    "buckets, second rank": (create_bucket_loader, {"rank": 1, "world_size": 2}),
    "packed": (create_packed_loader, {}),
    "packed, split": (create_packed_loader, {"split": True}),
    "packed, second rank": (create_packed_loader, {"rank": 1, "world_size": 2}),
}


def create_loader(case, seed):
    create, options = ORDERS[case]
    return create(num_workers=2, seed=seed, **options)


def digest_remaining_batches(case, state):
    loader = create_loader(case, seed=99)
    loader.load_state_dict(state)
    return observe.digest(train(loader, state["epoch"])[0])


def record_states(case):
    _, checkpoints = train(create_loader(case, seed=7))
    states = [json.loads(checkpoints[index][1]) for index in (0, len(checkpoints) // 2, -3)]
    return [{"state": state, "digest": digest_remaining_batches(case, state)} for state in states]


def record_observations():
    return {
        "names": observe_second.names(),
        "flags": observe_second.flags(),
        "states": {case: record_states(case) for case in ORDERS},
    }
