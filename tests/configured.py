"""Forecasters built from their configs."""

import pytest
import torch

import calibwb


def import_from_config(name, directory, shallow=False):
    """Import TTM-R1 or PatchTST with seeded random weights from a saved directory, and return the ONNX path.

    With `shallow`, each stack of repeated layers has one layer, which keeps the ops and shortens the export.
    """
    torch.manual_seed(0)
    if name == "patchtst":
        from transformers import PatchTSTConfig, PatchTSTForPrediction

        sizes = {"patch_length": 12, "patch_stride": 12, "d_model": 128, "num_attention_heads": 16, "ffn_dim": 512}
        if shallow:
            sizes["num_hidden_layers"] = 1
        model = PatchTSTForPrediction(
            PatchTSTConfig(num_input_channels=7, context_length=512, prediction_length=96, **sizes)
        )
    else:
        module = pytest.importorskip("tsfm_public.models.tinytimemixer")
        sizes = {
            "patch_length": 64,
            "patch_stride": 64,
            "d_model": 192,
            "num_layers": 2,
            "adaptive_patching_levels": 3,
            "decoder_d_model": 128,
        }
        if shallow:
            sizes |= {"num_layers": 1, "decoder_num_layers": 1}
        model = module.TinyTimeMixerForPrediction(
            module.TinyTimeMixerConfig(context_length=512, prediction_length=96, **sizes)
        )
    model.save_pretrained(directory / name)
    return calibwb.import_model(f"hf:{directory / name}", directory / "model.onnx").path
