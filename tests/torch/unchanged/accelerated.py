"""One epoch, of six batches over all ranks, under whichever launcher."""

import accelerate
import record
import torch


def read(accelerator):
    torch.manual_seed(0)
    rows = torch.arange(24.0)[:, None].repeat(1, 10_000)
    return record.digest(
        accelerator.prepare(torch.utils.data.DataLoader(rows, 4, True, num_workers=1))
    )


if __name__ == "__main__":
    accelerator = accelerate.Accelerator(cpu=True)
    record.save(accelerator.process_index, batches=read(accelerator))
    accelerator.end_training()
