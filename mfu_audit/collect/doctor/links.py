"""All-reduce bandwidth: of the whole job, and in pairs, since one bad link slows a whole ring alike."""

import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

TIMEOUT = timedelta(minutes=3)
_REPEATS = 8


def measure_links(device: torch.device, hosts: list[str]) -> dict[str, Any]:
    """Every rank calls this. A rank's figure is that of its best partner, so one bad rank stands alone."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    elements = 1 << (26 if device.type == "cuda" else 20)
    whole_job_rate, right = _all_reduce(device, dist.new_group(backend=backend, timeout=TIMEOUT), elements)
    reading: dict[str, Any] = {"all_reduce_gb_per_s": whole_job_rate}

    by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    rails = [
        [its[i] for its in by_host.values() if i < len(its)] for i in range(max(map(len, by_host.values())))
    ]
    pair_results = []
    for key, rings in (("within_host_gb_per_s", by_host.values()), ("between_hosts_gb_per_s", rails)):
        rates = []
        for pairs in pair_rounds(rings):
            groups = {pair: dist.new_group(list(pair), TIMEOUT, backend) for pair in pairs}
            dist.barrier()
            for pair, group in groups.items():
                if dist.get_rank() in pair:
                    rate, pair_right = _all_reduce(device, group, elements)
                    rates.append(rate)
                    pair_results.append(pair_right)
        reading[key] = max(rates, default=None)
    return reading | {"all_reduce_right": right, "pair_sums_right": pair_results}


def pair_rounds(rings: Iterable[list[int]]) -> list[list[tuple[int, int]]]:
    """Rounds of disjoint pairs, in which each rank meets both its neighbours in its ring."""
    rounds: list[list[tuple[int, int]]] = [[], [], []]
    for ring in rings:
        for index in range(len(ring) - 1):
            rounds[index % 2].append((ring[index], ring[index + 1]))
        if len(ring) > 2:
            rounds[2 if len(ring) % 2 else 1].append((ring[0], ring[-1]))
    return [pairs for pairs in rounds if pairs]


def _all_reduce(device: torch.device, group: Any, elements: int) -> tuple[float, bool]:
    """Bus bandwidth in GB/s, and whether every sum was right."""
    size = dist.get_world_size(group)
    pattern = (torch.arange(elements, device=device, dtype=torch.int32) % 251).float()
    expected = pattern * size + 1  # small whole numbers, so the order of the sum cannot matter
    times_s, right = [], True
    for _ in range(_REPEATS):
        values = pattern + (dist.get_rank(group) == 0)
        dist.all_reduce(torch.zeros(1, device=device), group=group)  # so that all start together
        _wait_for(device)
        start_s = time.perf_counter()
        dist.all_reduce(values, group=group)
        _wait_for(device)
        times_s.append(time.perf_counter() - start_s)
        right &= torch.equal(values, expected)
    return 2 * (size - 1) / size * elements * 4 / min(times_s) / 1e9, right


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
