"""Trains one timm model twice from one seed, stock and accelerated, and compares the runs."""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split
from torchvision import datasets, transforms

import torch_ext


def parse_arguments() -> argparse.Namespace:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, metavar="FOLDER", help="one subfolder of images a class"
    )
    parser.add_argument("--model", default="mobilenetv2_100" if gpu else "mobilenetv2_050")
    parser.add_argument("--size", type=int, default=224 if gpu else 64, help="of an image's side")
    parser.add_argument("--batch", type=int, default=128 if gpu else 32)
    parser.add_argument("--steps", type=int, default=150 if gpu else 250)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.size, arguments.batch - 1) < 1:
        parser.error("expected positive --steps and --size, and a --batch of 2 or more")
    if not timm.is_model(arguments.model):
        parser.error(f"timm has no model named {arguments.model}")
    try:
        images = len(load_images(arguments)[0])
    except OSError as error:
        parser.error(f"expected --data to hold one subfolder of images a class: {error}")
    if images < 3:
        parser.error(f"expected 3 or more images in {arguments.data}, found {images}")
    arguments.device = "cuda" if gpu else "cpu"
    return arguments


def load_images(arguments: argparse.Namespace) -> tuple[Any, int]:
    """Returns a data set and its number of classes."""
    if arguments.data is None:
        digits = load_digits()
        images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None].expand(
            -1, 3, -1, -1
        )
        return TensorDataset(images, torch.tensor(digits.target)), 10
    size = arguments.size
    steps = [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()]
    folder = datasets.ImageFolder(arguments.data, transforms.Compose(steps))
    return folder, len(folder.classes)


def batches(
    data: Dataset[Any], arguments: argparse.Namespace, **options: Any
) -> Iterator[tuple[Tensor, Tensor]]:
    for images, labels in DataLoader(data, min(arguments.batch, len(data)), **options):  # type: ignore[arg-type]
        enlarged = F.interpolate(images.to(arguments.device), arguments.size, mode="bilinear")
        yield enlarged.contiguous(memory_format=torch.channels_last), labels.to(arguments.device)


def peak_mebibytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_reserved() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def train(name: str, arguments: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    data, classes = load_images(arguments)
    held_out = max(len(data) // 5, 1)
    training, testing = random_split(data, [len(data) - held_out, held_out])
    model = timm.create_model(arguments.model, num_classes=classes)
    model.to(arguments.device, memory_format=torch.channels_last)
    if name == "accelerated":
        torch_ext.accelerate(model, cuda_graphs=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, arguments.steps + 1)
    autocast = torch.autocast(arguments.device, torch.bfloat16, enabled=arguments.device == "cuda")

    epochs = (batches(training, arguments, shuffle=True, drop_last=True) for _ in itertools.count())
    times, losses = [], []
    for images, labels in itertools.islice(itertools.chain.from_iterable(epochs), arguments.steps):
        start = time.perf_counter()
        with autocast:
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # which also waits for the GPU
        times.append(time.perf_counter() - start)
        schedule.step()
        if len(times) == 1 and arguments.device == "cuda":
            torch.cuda.empty_cache()  # forget cuDNN's trial workspaces
            torch.cuda.reset_peak_memory_stats()
        if sys.stdout.isatty() or len(times) % 25 == 0:
            progress = f"{name:<12} step {len(times)}/{arguments.steps}  loss {losses[-1]:.3f} "
            print(progress, end="\r" if sys.stdout.isatty() else "\n", flush=True)
    peak = peak_mebibytes(arguments.device)
    print()

    model.eval()
    with torch.no_grad(), autocast:
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in batches(testing, arguments))
    return {
        "step time, ms": 1e3 * statistics.median(times),
        "peak memory, MiB": peak,
        "first loss": losses[0],
        "last loss": statistics.mean(losses[-10:]),
        "held-out accuracy, %": 100 * right / held_out,
    }


def main() -> None:
    arguments = parse_arguments()
    where = torch.cuda.get_device_name() if arguments.device == "cuda" else "the CPU"
    print(
        f"{arguments.model}, {arguments.size} px, batch {arguments.batch}, on {where}", flush=True
    )
    runs = []
    for name in ("stock", "accelerated"):
        # A process each, so that neither run inherits the other's memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs.append(process.submit(train, name, arguments).result())
    print(f"{'':<22}{'stock':>12}{'accelerated':>14}")
    for label in runs[0]:
        print(f"{label:<22}{runs[0][label]:>12.3f}{runs[1][label]:>14.3f}")


if __name__ == "__main__":
    main()
