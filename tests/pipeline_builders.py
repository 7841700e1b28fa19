"""Small fitted models and their data, for the tests of run, evaluate and sweep."""

import numpy as np
import pandas as pd
from builders import ModelBuilder

CLASSES = ["ant", "bee", "cat"]
FEATURES = ["width", "height", "mass", "speed"]


def generate_series(start, count, noise=0.5, seed=0):
    """Return hourly rows with a daily and a weekly cycle."""
    hours = np.arange(start, start + count)
    values = 20 + 5 * np.sin(2 * np.pi * hours / 24) + 2 * np.sin(2 * np.pi * hours / 168)
    values += np.random.default_rng([seed, start]).normal(0, noise, count)
    return pd.DataFrame({"time": pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h"), "load": values})


def save_forecaster(directory, context=512, horizon=96, channel_count=1):
    """Save a ridge regression of `generate_series`, which forecasts each channel alone."""
    windows = np.lib.stride_tricks.sliding_window_view(generate_series(0, 3000).load.to_numpy(), context + horizon)
    past, future = np.split(windows, [context], axis=1)
    weight = np.linalg.solve(past.T @ past + 1000 * np.eye(context), past.T @ future)
    net = ModelBuilder()
    channels_first = net.Transpose(net.input((1, context, channel_count)), perm=[0, 2, 1])
    return net.save(directory, net.Transpose(net.MatMul(channels_first, weight, name="head"), perm=[0, 2, 1], out="y"))


def save_classifier(directory):
    """Save a two-layer classifier whose class is the largest of the first three features."""
    net = ModelBuilder()
    hidden = net.Relu(net.MatMul(net.input((1, 4)), np.hstack([np.eye(4), -np.eye(4)]), name="hidden"))
    return net.save(directory, net.MatMul(hidden, np.vstack([np.eye(4, 3), -np.eye(4, 3)]), name="scores"))


def generate_rows(count, seed=0):
    rng = np.random.default_rng(seed)
    classes = rng.integers(0, 3, count)
    features = rng.normal(0, 0.3, (count, 4)) + 4 * np.eye(3, 4)[classes]
    return pd.DataFrame(features, columns=FEATURES).assign(label=np.array(CLASSES)[classes])


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }
