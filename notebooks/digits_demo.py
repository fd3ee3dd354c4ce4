"""Train a classifier on the UCI digits with a plain GradientTape loop, and watch it move itself to XLA."""

import itertools
import statistics
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import autodiff as ad

STEPS, BATCH, WIDTHS = 5000, 64, (64, 128, 64, 10)


def predict(layers, x):
    for weights, bias in layers[:-1]:
        x = ad.nn.relu(ad.nn.bias_add(x @ weights, bias))
    weights, bias = layers[-1]
    return ad.nn.bias_add(x @ weights, bias)


def train(layers, images, labels, rng):
    """Returns each step's time, and whether any of that step ran on NumPy."""
    optimiser = ad.optim.Adam(layers, ad.optim.LinearDecay(3e-3, STEPS))  # a changing rate compiles nothing new
    history = []
    for _ in (progress := trange(STEPS, desc="training")):
        batch = rng.integers(len(images), size=BATCH)
        numpy_runs, start = ad.counters().numpy_runs, time.perf_counter()

        with ad.GradientTape() as tape:
            loss = ad.nn.sparse_softmax_cross_entropy(predict(layers, images[batch]), labels[batch], reduction="mean")
        optimiser.step(tape.gradient(loss, layers))
        latest = loss.item()

        seconds, on_numpy = time.perf_counter() - start, ad.counters().numpy_runs > numpy_runs
        history.append((seconds, on_numpy))
        progress.set_postfix_str(f"loss {latest:.4f} on {'NumPy' if on_numpy else 'XLA'}", refresh=False)
    return history


def main():
    images, labels = load_digits(return_X_y=True)
    images, held_images, labels, held_labels = train_test_split(
        (images / 16).astype("float32"), labels, test_size=0.25, stratify=labels, random_state=0
    )
    rng = np.random.default_rng(0)
    layers = [
        (ad.Variable(rng.normal(0, (2 / m) ** 0.5, (m, n)), ad.float32), ad.Variable(np.zeros(n), ad.float32))
        for m, n in itertools.pairwise(WIDTHS)
    ]
    history = train(layers, images, labels, rng)

    accuracy = ad.mean(ad.argmax(predict(layers, held_images), axis=1) == held_labels)
    print(f"Held-out accuracy: {accuracy:.1%} of {len(held_labels)} digits")
    for phase, on_numpy in [("before promotion", True), ("after promotion", False)]:
        if times := [seconds for seconds, flag in history if flag == on_numpy]:
            median, where = statistics.median(times), "NumPy" if on_numpy else "XLA"
            print(f"Time per step {phase}: {median * 1e6:.0f} µs (median of {len(times)} steps on {where})")
    print(f"Counters: {ad.counters()}")


if __name__ == "__main__":
    main()
