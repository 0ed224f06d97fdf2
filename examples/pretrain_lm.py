"""Pre-train a tiny language model on token files. Kill it, and resume on any number of ranks.

    torchrun --standalone --nproc-per-node=2 examples/pretrain_lm.py run
    torchrun --standalone --nproc-per-node=1 examples/pretrain_lm.py run

The second command goes on from the first one's last checkpoint, with the batches that it would
have had. The tokens are the bytes of Python's own source files and of its help texts.
"""

import argparse
import os
import pydoc_data.topics
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from shmring import RingLoader, data

CONTEXT, WIDTH, GLOBAL_BATCH = 32, 64, 24


def write_tokens(folder):
    sources = sorted(Path(os.__file__).parent.glob("*.py"))
    texts = {
        "code": b"".join(path.read_bytes() for path in sources),
        "prose": "".join(pydoc_data.topics.topics.values()).encode(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        np.frombuffer(text, np.uint8).astype(np.uint16).tofile(folder / f"{name}.bin")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        return self.head(self.layer(self.tokens(tokens) + self.places.weight, mask, is_causal=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the tokens and the checkpoint")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=50)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if GLOBAL_BATCH % world_size:
        parser.error(f"the number of ranks must divide the global batch, {GLOBAL_BATCH}")
    if rank == 0:
        write_tokens(args.folder)
    dist.barrier()

    code, prose = (
        data.Tokens(args.folder / f"{name}.bin", CONTEXT + 1, dtype="uint16")
        for name in ("code", "prose")
    )
    loader = RingLoader(
        data.Mix([code, prose], weights=[0.7, 0.3], length=args.steps * GLOBAL_BATCH),
        GLOBAL_BATCH // world_size,
        shuffle=data.BlockShuffle(1),
        seed=0,
        rank=rank,
        world_size=world_size,
        num_workers=1,
        device=device,
    )
    torch.manual_seed(0)
    network = Model().to(device)
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    parts = {"model": network, "optimizer": optimizer, "loader": loader}
    checkpoint = args.folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)

    model = nn.parallel.DistributedDataParallel(network)
    with loader:
        for step, tokens in enumerate(loader, loader.state_dict()["batches"] + 1):
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % args.save_every == 0:
                dist.all_reduce(loss := loss.detach())
                if rank == 0:  # One rank's state serves all, at any world size.
                    unfinished = checkpoint.with_suffix(".tmp")
                    torch.save(
                        {name: part.state_dict() for name, part in parts.items()}, unfinished
                    )
                    unfinished.replace(checkpoint)
                    print(f"step {step}: loss {loss / world_size:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
