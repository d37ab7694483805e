"""How often the paired 95% interval holds the true drop, on made-up rows. No Spark.

The true drop is that of one very large sample. Each trial draws a fresh small one. Each generator
of rows returns the baseline's outputs, the candidate's outputs and the labels.
"""

import argparse

import numpy as np

from tests.ml.metrics import photos
from tests.ml.metrics.measuring import drop


def classes(rng, rows):
    """Logits of five classes of unequal frequency. The candidate's have more noise."""
    labels = rng.choice(5, rows, p=[0.4, 0.3, 0.15, 0.1, 0.05])
    baseline = 2.5 * np.eye(5)[labels] + rng.normal(size=(rows, 5))
    return baseline, baseline + 0.5 * rng.normal(size=baseline.shape), labels


def rare(rng, rows):
    """The baseline is always right, and the candidate is wrong on one row in 200."""
    labels = np.ones(rows, int)
    return labels, (rng.random(rows) > 0.005).astype(int), labels


def values(rng, rows):
    """A regressor's outputs. The candidate's have more noise."""
    labels = rng.normal(size=rows)
    baseline = labels + 0.6 * rng.normal(size=rows)
    return baseline, baseline + 0.2 * rng.normal(size=rows), labels


def pixels(rng, rows):
    """Maps of 4 × 4 classes. Each photo has its own error rate, so its pixels are correlated."""
    labels = rng.integers(0, 4, (rows, 1, 2)).repeat(4, 1).repeat(2, 2)
    difficulty, fragility = rng.random((2, rows, 1, 1))
    is_random = rng.random(labels.shape) < 0.3 * difficulty
    baseline = np.where(is_random, rng.integers(0, 4, labels.shape), labels)
    is_lost = rng.random(labels.shape) < 0.2 * fragility**3
    return baseline, np.where(is_lost, 0, baseline), labels


def boxes(rng, rows):
    """A detector's boxes. The candidate's are moved by about a pixel."""
    annotations = photos.annotations(rng, rows)
    baseline = photos.detections(rng, annotations, copies=2)
    baseline["scores"] = [rng.random(len(row)) for row in baseline["scores"]]
    moved = [row + rng.normal(size=row.shape) for row in baseline["boxes"]]
    return baseline, baseline | {"boxes": moved}, annotations


# Each case has some metrics, their generator, the rows of the large sample, and those of a trial.
CASES = [
    (
        ["accuracy", "f1", "auc", "average_precision", "cross_entropy", "ece"],
        classes,
        400_000,
        [200, 2000],
    ),
    (["accuracy"], rare, 400_000, [200, 2000]),
    (["pearson", "spearman", "r2"], values, 400_000, [200, 2000]),
    (["miou"], pixels, 30_000, [50, 200]),
    (["map"], boxes, 5000, [50]),
]


def print_coverage(metric, generate, population_rows, sample_sizes, trials):
    """Print for each sample size how many intervals hold the true drop, and how many end below."""
    rng = np.random.default_rng(0)
    true_drop = drop(metric, *generate(rng, population_rows)).drop
    line = f"{metric:<18}{generate.__name__:<8}"
    for rows in sample_sizes:
        drops = [drop(metric, *generate(rng, rows)) for _ in range(trials)]
        covered = np.mean([trial.low <= true_drop <= trial.high for trial in drops])
        too_low = np.mean([trial.high < true_drop for trial in drops])
        line += f"{rows:>8}:{100 * covered:6.1f}{100 * too_low:5.1f}"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--only", help="one metric")
    arguments = parser.parse_args()
    print("metric, data, and for each number of rows: % of intervals that hold, % that end too low")
    for metrics, generate, population_rows, sample_sizes in CASES:
        for metric in metrics:
            if arguments.only in (None, metric):
                print_coverage(metric, generate, population_rows, sample_sizes, arguments.trials)


if __name__ == "__main__":
    main()
