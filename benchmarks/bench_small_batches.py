"""The models of bench_models at batches so small that the host's time is most of a step."""

from collections.abc import Iterator

from benchmarks import bench_models
from torch_ext._bench import Workload


def workloads(device: str) -> Iterator[tuple[Workload, bool]]:
    for name in bench_models.MODELS:
        yield Workload(name, 2, device), False
        yield Workload(name, 1, device, infers=True), (name, device) == ("mobilenetv2_100", "cuda")


if __name__ == "__main__":
    bench_models.main("small_batches", workloads)
