import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import calibwb  # Turns the libraries' telemetry off before any of them loads.

SHARED = Path(__file__).parents[2] / "shared" / "data"
HUB = {
    "ttm": "ibm-granite/granite-timeseries-ttm-r2",
    "chronos": "amazon/chronos-bolt-tiny",
    "resnet": "microsoft/resnet-50",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "wav2vec2": "facebook/wav2vec2-base-960h",
    "whisper": "openai/whisper-tiny",
    "timesfm": "google/timesfm-2.5-200m-transformers",
}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real data and models are not in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Make a file or directory once for all test processes."""
    directory = tmp_path_factory.getbasetemp()
    directory = directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory

    def create_once(name, create):
        with FileLock(directory / f"{name}.lock"):
            if not (directory / name).exists():
                create(directory / name)
        return directory / name

    return create_once


@pytest.fixture(scope="session")
def hub():
    """A hub model's name, if the hub can be reached."""
    import huggingface_hub

    def get_hub_name(key):
        try:
            huggingface_hub.hf_hub_download(HUB[key], "config.json")
        except OSError as error:
            pytest.skip(f"{HUB[key]} cannot be downloaded: {error}")
        return HUB[key]

    return get_hub_name


@pytest.fixture(scope="session")
def imported(once, hub):
    return lambda key: once(f"{key}.onnx", lambda path: calibwb.import_model(f"hf:{hub(key)}", path, target="ort"))


@pytest.fixture(scope="session")
def demo_source(once):
    """The demo's study, to be read only."""
    return once("demo", calibwb.demo)


@pytest.fixture
def demo(demo_source, tmp_path):
    return Path(shutil.copytree(demo_source, tmp_path / "demo"))


@pytest.fixture(scope="session")
def forecaster(demo_source):
    return demo_source / "source" / "model.onnx"


@pytest.fixture(scope="session")
def series(demo_source):
    return demo_source / "source" / "synthetic.csv"
