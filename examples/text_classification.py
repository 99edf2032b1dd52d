"""Trains a transformer to sort news into four classes.

python text_classification.py ag_news.csv                        on one GPU
python text_classification.py ag_news.csv --gpus 4               on four, from one process
torchrun --nproc-per-node 4 text_classification.py ag_news.csv   on four, from a process each
"""

import argparse
import os
import re
import sys
from collections import Counter
from pathlib import Path

import ag_news
import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

PADDING, UNKNOWN = 0, 1


class Classifier(nn.Module):
    """A transformer encoder, whose outputs are averaged over the words to score each class."""

    def __init__(self, words, length, width, layers):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.1, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, len(ag_news.CLASSES))

    def forward(self, tokens):
        padding = tokens == PADDING
        x = self.words(tokens) + self.places(torch.arange(tokens.size(1), device=tokens.device))
        x = self.encoder(x, src_key_padding_mask=padding).masked_fill(padding[..., None], 0)
        return self.head(x.sum(1) / (~padding).sum(1, keepdim=True))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", help="rows of a class (1 to 4), a title and a description")
    parser.add_argument("--device", default="keel", choices=["keel", "cuda", "cpu"])
    parser.add_argument(
        "--checkpoint", type=Path, help="saved after each epoch; if it exists, training resumes from it"
    )
    numbers = {"gpus": 1, "train-rows": 6000, "epochs": 4, "batch": 64, "length": 48, "width": 64, "layers": 1}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    if min(getattr(args, name.replace("-", "_")) for name in numbers) < 1 or args.width % 4:
        parser.error("the numbers must be positive, and --width a multiple of 4")
    if args.gpus > 1 and ("RANK" in os.environ or args.device == "cpu"):
        parser.error("--gpus is for one process with several GPUs")
    if args.checkpoint and not args.checkpoint.parent.is_dir():
        parser.error(f"there is no folder {args.checkpoint.parent} for the checkpoint")
    return args


def choose_device(args):
    if args.device == "cpu":
        return torch.device("cpu")
    if args.device == "keel":
        import torch_keel  # noqa: F401
    module = torch.get_device_module(args.device)
    module.init()  # says what is missing, if there is no device
    if args.gpus > module.device_count():
        sys.exit(f"--gpus is {args.gpus}, but there are only {module.device_count()}.")
    index = int(os.environ.get("LOCAL_RANK", 0)) % module.device_count()  # ranks may share a GPU
    module.set_device(index)
    return torch.device(args.device, index)


def load(args):
    """Returns every row's tokens and class, and the vocabulary of the training rows."""
    try:
        rows = ag_news.read(args.csv)
    except ag_news.DataError as error:
        sys.exit(str(error))
    if len(rows) <= args.train_rows:
        sys.exit(
            f"{args.csv} has {len(rows)} rows, which leaves none to test on. Lower --train-rows ({args.train_rows})."
        )
    texts = [re.findall(r"\w+", text.lower()) for _, text in rows]
    counts = Counter(word for text in texts[: args.train_rows] for word in text)
    vocabulary = [word for word, count in counts.most_common(30_000) if count > 1]
    ids = {word: number for number, word in enumerate(vocabulary, UNKNOWN + 1)}
    encoded = [[ids.get(word, UNKNOWN) for word in text[: args.length]] or [UNKNOWN] for text in texts]
    tokens = torch.tensor([row + [PADDING] * (args.length - len(row)) for row in encoded])
    return tokens, torch.tensor([label for label, _ in rows]), vocabulary


def resume(path, parts, recipe):
    """Returns the number of epochs that are done."""
    if not (path and path.exists()):
        return 0
    try:
        saved = torch.load(path, map_location="cpu")
        same = saved["recipe"] == recipe
    except Exception as error:
        sys.exit(f"{path} is not a checkpoint of this script ({type(error).__name__}). Choose another --checkpoint.")
    if not same:
        sys.exit(f"{path} was trained on other data or with other sizes. Choose another --checkpoint.")
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    return saved["epoch"]


def save(path, parts, recipe, epoch):
    unfinished = path.with_name(path.name + ".part")
    torch.save(
        {"recipe": recipe, "epoch": epoch, **{name: part.state_dict() for name, part in parts.items()}}, unfinished
    )
    unfinished.replace(path)  # an interruption leaves the last checkpoint whole


@torch.no_grad()
def accuracy(model, tokens, labels, device, rank, ranks):
    model.eval()
    batches = list(zip(tokens.split(256), labels.split(256)))[rank::ranks]
    right = torch.tensor(sum(int((model(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in batches))
    if ranks > 1:
        dist.all_reduce(right)
    return right.item() / len(labels)


def main():
    args = parse_arguments()
    tokens, labels, vocabulary = load(args)
    device = choose_device(args)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if min(args.batch, args.train_rows) < ranks:
        sys.exit(f"--batch and --train-rows must be at least the number of processes, {ranks}.")
    if ranks > 1:
        dist.init_process_group("gloo")

    torch.manual_seed(0)
    model = trained = Classifier(len(vocabulary) + 2, args.length, args.width, args.layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    parts = {"model": model, "optimizer": optimizer}
    recipe = {"vocabulary": vocabulary, "length": args.length, "width": args.width, "layers": args.layers}
    done = resume(args.checkpoint, parts, recipe)
    if done and rank == 0:
        print(f"Resuming after epoch {done}")
    if ranks > 1:
        trained = nn.parallel.DistributedDataParallel(model)
    elif args.gpus > 1:
        trained = nn.DataParallel(model, list(range(args.gpus)))

    for epoch in range(done + 1, args.epochs + 1):
        # All of these depend only on the epoch, so a resumed run goes on as an unbroken one would.
        order = torch.randperm(args.train_rows, generator=torch.Generator().manual_seed(epoch))
        torch.manual_seed(epoch * ranks + rank)
        optimizer.param_groups[0]["lr"] = 2e-3 / epoch
        model.train()
        batches = [batch for batch in order.split(args.batch) if len(batch) >= ranks]
        total = torch.zeros((), device=device)
        for batch in tqdm(batches, f"epoch {epoch}", leave=False, disable=rank > 0 or None):
            mine = batch[rank::ranks]
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(trained(tokens[mine].to(device)), labels[mine].to(device))
            loss.backward()
            optimizer.step()
            total += loss.detach()
        score = accuracy(model, tokens[args.train_rows :], labels[args.train_rows :], device, rank, ranks)
        if rank == 0:
            print(f"epoch {epoch}: loss {total.item() / len(batches):.4f}, test accuracy {score:.1%}", flush=True)
            if args.checkpoint:
                save(args.checkpoint, parts, recipe, epoch)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
