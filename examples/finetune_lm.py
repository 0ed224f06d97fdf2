"""Fine-tune a language model on Parquet files. Stop it, and resume on any number of ranks.

    torchrun --standalone --nproc-per-node=2 examples/finetune_lm.py run --stop-after 20
    torchrun --standalone --nproc-per-node=1 examples/finetune_lm.py run

The second command goes on from the first one's checkpoint, and trains on exactly the texts that
were left. It needs transformers and pyarrow. To use your own model and data, pass --model, and put
Parquet files with input_ids and labels in the folder. Otherwise a tiny new model learns to finish
the paragraphs of Python's help texts.
"""

import argparse
import os
import pydoc_data.topics
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import transformers

from shmring import RingLoader, data

IGNORED = -100


def write_texts(path):
    """The tokens are bytes. A paragraph's first ten are the prompt, which is not trained on."""
    paragraphs = "".join(pydoc_data.topics.topics.values()).encode().split(b"\n\n")
    texts = [list(text) for text in paragraphs if 20 <= len(text) <= 200][:400]
    labels = [[IGNORED] * 10 + tokens[10:] for tokens in texts]
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"input_ids": texts, "labels": labels}), path)


def make_model(name):
    if name:
        return transformers.AutoModelForCausalLM.from_pretrained(name)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def train_step(model, optimizer, batch):
    """Returns the mean loss of a token, and the number of texts, over all ranks."""
    batch["labels"] = batch["labels"].long()  # The file may hold narrower integers.
    # Batches differ in size, so the loss is divided by the labels of all ranks, not of this one.
    labels = (batch["labels"][:, 1:] != IGNORED).sum()
    counts = torch.stack([labels, labels.new_tensor(len(batch["labels"]))])
    dist.all_reduce(counts)
    loss = model(**batch, use_cache=False, num_items_in_batch=counts[0].clamp(min=1)).loss
    optimizer.zero_grad()
    (loss * dist.get_world_size()).backward()  # DistributedDataParallel divides by that again.
    optimizer.step()
    dist.all_reduce(loss := loss.detach())
    return loss.item(), counts[1].item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the Parquet files and the checkpoint")
    parser.add_argument("--model", help="a pretrained model's name or folder")
    parser.add_argument("--budget", type=int, default=1024, help="padded tokens for each rank")
    parser.add_argument("--lr", type=float, help="3e-3, or 2e-5 for a pretrained model")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--stop-after", type=int, help="save and stop after this many steps")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if rank == 0 and not any(args.folder.glob("*.parquet")):
        write_texts(args.folder / "train.parquet")
    dist.barrier()

    rows = data.Parquet(args.folder, columns=["input_ids", "labels"])
    loader = RingLoader(
        rows,
        batch_sampler=data.Buckets(rows.lengths("input_ids"), args.budget, multiple=8),
        collate_fn=partial(data.pad, value={"labels": IGNORED}, multiple=8, mask="attention_mask"),
        seed=0,
        rank=rank,
        world_size=world_size,
        num_workers=1,
        device=device,
    )
    torch.manual_seed(0)
    network = make_model(args.model).to(device).train()
    optimizer = torch.optim.AdamW(network.parameters(), args.lr or (2e-5 if args.model else 3e-3))
    parts = {"model": network, "optimizer": optimizer, "loader": loader}
    checkpoint = args.folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)

    def save():
        if rank == 0:  # One rank's state serves all, at any world size.
            unfinished = checkpoint.with_suffix(".tmp")
            torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
            unfinished.replace(checkpoint)

    model = torch.nn.parallel.DistributedDataParallel(network)
    epochs = range(loader.state_dict()["epoch"], args.epochs)
    with loader:
        for step, (epoch, batch) in enumerate(((e, b) for e in epochs for b in loader), 1):
            loss, texts = train_step(model, optimizer, batch)
            if rank == 0:
                print(f"epoch {epoch}: {texts} texts, loss {loss:.4f}", flush=True)
            if step == args.stop_after:
                break
            if step % args.save_every == 0:
                save()
        save()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
