"""Two epochs of four batches from two shards, batched in the workers and again after them."""

import record
import torch
import webdataset


def add_noise(image):
    return image + torch.rand(())


def train():
    torch.manual_seed(0)
    shards = webdataset.WebDataset("../shard-{0..1}.tar", shardshuffle=False).decode("torchrgb")
    shards = shards.to_tuple("jpg", "cls").map_tuple(add_noise, int).batched(3)
    loader = webdataset.WebLoader(shards, batch_size=None, num_workers=2).unbatched().batched(4)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(2))
    model(torch.zeros(1, 3, 96, 96))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(2):
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), torch.as_tensor(labels)).backward()
            optimizer.step()
    return record.digest(model.parameters())


if __name__ == "__main__":
    record.save(weights=train())
