"""The keywords of `collect`, and the default sample counts."""

import inspect
import re

import pytest

import calibwb
from calibwb.collectors.config import CollectConfig


def test_every_setting_is_a_documented_keyword():
    parameters = list(inspect.signature(calibwb.collect).parameters)
    assert set(parameters) >= CollectConfig.model_fields.keys()
    assert re.findall(r"(?m)^    ([a-z_]+): ", inspect.getdoc(calibwb.collect)) == parameters


def test_unknown_keyword_raises_input_error(tmp_path):
    with pytest.raises(calibwb.InputError, match=r"'hold_out'.*holdout"):
        calibwb.collect("model.onnx", "data.npy", tmp_path / "study", hold_out=8)
