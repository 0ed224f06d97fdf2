"""A script that knows nothing of shmring. It drops each pinned batch while its copy is queued.

`python tests/gpu/unchanged.py WIDTH` prints each row's least and greatest value.
"""

import sys

import torch

WIDTH = int(sys.argv[1])


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return torch.full((WIDTH,), index, dtype=torch.int32)


if __name__ == "__main__":
    found = []
    loader = torch.utils.data.DataLoader(Rows(), 4, num_workers=2, pin_memory=True)
    for _ in range(2):
        for batch in loader:
            assert batch.is_pinned()
            torch.cuda._sleep(15_000_000)
            found.append(torch.stack(batch.to("cuda", non_blocking=True).aminmax(dim=1), 1))
    print(torch.cat(found).tolist())
