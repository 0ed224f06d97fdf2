"""Lightning starts a second rank itself. Each has two epochs of three batches."""

import lightning
import record
import torch


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.rand(10_000) + index


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(10_000, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-8)


def train():
    lightning.seed_everything(0, workers=True)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, barebones=True
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(Rows(), 4, True, num_workers=1))
    return trainer.global_rank, record.digest(module.parameters())


if __name__ == "__main__":
    rank, weights = train()
    record.save(rank, weights=weights)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
