"""The demo's synthetic series, and a small forecaster with TTM's shapes and scaler that learns it in seconds."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from calibwb.common import progress
from calibwb.graph.passes.input_normalization import SCALER_EPSILON

CONTEXT_LENGTH = 512
PATCH_LENGTH = 64
HORIZON = 96
_ROW_COUNT = 14_000
_HIDDEN_SIZE = 48
_TRAINING_STEP_COUNT = 250


def generate_synthetic_series() -> pd.DataFrame:
    """Return hourly values with daily and weekly cycles, slow drift and rare spikes."""
    rng = np.random.default_rng(0)
    hours = np.arange(_ROW_COUNT)
    columns = {}
    for name, mean, amplitude in (("synthetic_load", 120, 30), ("synthetic_pressure", 1016, 2)):
        cycles = sum(
            rng.uniform(0.4, 1) * np.sin(2 * np.pi * hours / period + rng.uniform(0, 6)) for period in (12, 24, 168)
        )
        drift = pd.Series(rng.normal(size=_ROW_COUNT)).ewm(span=200).mean().to_numpy() * 6
        spikes = (rng.random(_ROW_COUNT) < 0.002) * rng.exponential(2, _ROW_COUNT)
        columns[name] = (mean + amplitude * (cycles + drift + spikes + rng.normal(0, 0.15, _ROW_COUNT))).round(2)
    return pd.DataFrame(
        {"time": pd.date_range("2024-01-01", periods=_ROW_COUNT, freq="h").strftime("%Y-%m-%d %H:%M"), **columns}
    )


def _create_mlp(size: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size))


class MixerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patch_norm = nn.LayerNorm(_HIDDEN_SIZE)
        self.feature_norm = nn.LayerNorm(_HIDDEN_SIZE)
        self.patch_mixer = _create_mlp(CONTEXT_LENGTH // PATCH_LENGTH)
        self.feature_mixer = _create_mlp(_HIDDEN_SIZE)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.patch_mixer(self.patch_norm(x).mT).mT
        return x + self.feature_mixer(self.feature_norm(x))


class DemoForecaster(nn.Module):
    """Maps a context of [N,512,1] to a forecast of [N,96,1]."""

    def __init__(self) -> None:
        super().__init__()
        self.patcher = nn.Linear(PATCH_LENGTH, _HIDDEN_SIZE)
        self.mixers = nn.Sequential(MixerBlock(), MixerBlock())
        self.head = nn.Linear(CONTEXT_LENGTH // PATCH_LENGTH * _HIDDEN_SIZE, HORIZON)

    def forward(self, past_values: Tensor) -> dict[str, Tensor]:
        mean = past_values.mean(1, keepdim=True)
        std = ((past_values - mean).square().mean(1, keepdim=True) + SCALER_EPSILON).sqrt()
        patches = (
            ((past_values - mean) / std)
            .reshape(-1, CONTEXT_LENGTH // PATCH_LENGTH, PATCH_LENGTH, 1)
            .permute(0, 3, 1, 2)
        )
        return {"forecast": self.head(self.mixers(self.patcher(patches)).flatten(2)).mT * std + mean}


def train_forecaster(series: pd.DataFrame) -> DemoForecaster:
    """Return a model trained on the first half of the rows, which `collect` never holds out."""
    values = torch.tensor(series.iloc[: len(series) // 2, 1:].to_numpy(np.float32))
    windows = values.T.unfold(1, CONTEXT_LENGTH + HORIZON, 1).flatten(0, 1)[..., None]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = DemoForecaster()
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for step in range(_TRAINING_STEP_COUNT):
            progress.report_progress("Training the demo's forecaster", step + 1, _TRAINING_STEP_COUNT)
            past, future = windows[torch.randint(len(windows), (64,))].split([CONTEXT_LENGTH, HORIZON], dim=1)
            optimizer.zero_grad()
            ((model(past)["forecast"] - future) / past.std(1, keepdim=True)).square().mean().backward()
            optimizer.step()
    return model.eval()
