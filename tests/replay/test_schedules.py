import random

import pytest

from mfu_audit.replay.schedules import simulate

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]

# Qi et al., Zero Bubble Pipeline Parallelism, Tables 5 and 9:
# stages, micro-batches, F, B, W, latency, then the bubble rates of 1F1B and ZB-H1.
PUBLISHED = [
    (8, 24, 18.522, 18.086, 9.337, 0.601, 0.2431, 0.1585),
    (8, 32, 18.513, 18.086, 9.331, 0.626, 0.1985, 0.1242),
    (8, 64, 18.546, 18.097, 9.321, 0.762, 0.1240, 0.0674),
    (8, 24, 29.718, 29.444, 19.927, 0.527, 0.2347, 0.1323),
    (8, 64, 29.935, 29.621, 19.388, 0.535, 0.1091, 0.0554),
    (16, 48, 11.347, 11.248, 8.132, 0.377, 0.2552, 0.1397),
    (16, 128, 11.325, 11.308, 8.109, 0.378, 0.1251, 0.0576),
    (32, 96, 10.419, 10.207, 7.715, 0.408, 0.2646, 0.1421),
    (32, 256, 10.402, 10.248, 7.698, 0.460, 0.1352, 0.0594),
]


def even(schedule, ranks, microbatches, f=1.0, b=1.0, w=1.0, **options):
    times = {"forward": [f] * ranks, "backward": [b] * ranks, "weight": [w] * ranks}
    return simulate(schedule, microbatches=microbatches, **times, **options)


@pytest.mark.parametrize("row", PUBLISHED)
def test_published_bubble_rates(row):
    *inputs, latency, rate_1f1b, rate_zb = row
    assert even("1f1b", *inputs, latency=latency).bubble_share == pytest.approx(rate_1f1b, abs=0.001)
    assert even("zero-bubble", *inputs, latency=latency).bubble_share == pytest.approx(rate_zb, abs=0.001)


@pytest.mark.parametrize("seed", range(30))
def test_closed_forms(seed):
    rng = random.Random(seed)
    ranks, virtual = rng.randint(1, 9), rng.randint(1, 4)
    microbatches = ranks * rng.randint(1, 4)
    f, b, w = rng.uniform(1, 2), rng.uniform(1, 2), rng.uniform(0, 1)
    idle = {
        "gpipe": (ranks - 1) * (f + b + w),
        "1f1b": (ranks - 1) * (f + b + w),
        "interleaved": (ranks - 1) * (f + b + w) / virtual,
        "zero-bubble": (ranks - 1) * (f + b - w),
    }
    for schedule in SCHEDULES:
        result = even(schedule, ranks, microbatches, f, b, w, virtual_stages=virtual)
        assert result.makespan == pytest.approx(microbatches * (f + b + w) + idle[schedule]), schedule
        assert result.bubble_share == pytest.approx(idle[schedule] / result.makespan, abs=1e-12)


def test_a_heavy_last_stage_with_latency():
    # time    0123456789012345
    # rank 0  FF......B....B
    # rank 1  ..FFBBBFFBBB
    result = simulate("1f1b", forward=[1, 2], backward=[1, 3], microbatches=2, latency=1)
    assert (result.makespan, result.bubble_share) == (14, 0.5)


@pytest.mark.parametrize(
    ("schedule", "peaks"),
    [
        ("gpipe", (8, 8, 8, 8)),
        ("1f1b", (4, 3, 2, 1)),
        ("interleaved", (6, 5, 4, 3)),  # 11, 9, 7 and 5 half-sized chunks
        ("zero-bubble", (4, 4, 4, 4)),  # held until the weight gradient is done
    ],
)
def test_activations_in_flight(schedule, peaks):
    assert even(schedule, 4, 8).peak_microbatches == peaks


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_any_shape_finishes_between_the_busiest_rank_and_no_overlap(schedule):
    rng = random.Random(0)
    for ranks in range(1, 8):
        for microbatches in range(1, 24):
            f, b, w = ([rng.uniform(0, 3) for _ in range(ranks)] for _ in range(3))
            options = {"microbatches": microbatches, "virtual_stages": rng.randint(1, 4)}
            result = simulate(schedule, forward=f, backward=b, weight=w, **options)
            work = [microbatches * sum(times) for times in zip(f, b, w, strict=True)]
            assert max(work) - 1e-9 <= result.makespan <= sum(work) + 1e-9
            assert all(1 <= peak <= microbatches for peak in result.peak_microbatches)


def test_a_deep_pipeline():
    assert even("1f1b", 64, 512).bubble_share == pytest.approx(63 / (512 + 63))


@pytest.mark.parametrize(
    ("schedule", "change", "cause"),
    [
        ("dualpipe", {}, "unknown schedule"),
        ("zero-bubble", {}, "weight-gradient"),
        ("1f1b", {"backward": [1]}, "each rank"),
        ("1f1b", {"microbatches": 0}, "at least 1"),
        ("1f1b", {"forward": [1, float("nan")]}, "finite"),
    ],
)
def test_bad_arguments(schedule, change, cause):
    with pytest.raises(ValueError, match=cause):
        simulate(schedule, **{"forward": [1, 1], "backward": [2, 2], "microbatches": 4, **change})
