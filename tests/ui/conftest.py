"""One dashboard server and one Chromium for all tests of this package, and small studies that each test copies."""

import os
import shutil
from pathlib import Path
from urllib.parse import urlencode

import pytest
from browser import expect, launch_chromium, start_dashboard, wait_until_idle
from builders import IMAGE, ModelBuilder, collect_study, generate_normal_samples

import calibwb


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send every browser test to one xdist worker, which then starts the only server."""
    for item in items:
        if "chromium" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group("dashboard"))


@pytest.fixture(scope="package")
def chromium():
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with launch_chromium() as context:
        yield context


@pytest.fixture(scope="package")
def server_directory(tmp_path_factory):
    """The server's working directory. Its home directory is home/ in it."""
    directory = tmp_path_factory.mktemp("server")
    (directory / "home").mkdir()
    return directory


@pytest.fixture(scope="package")
def server_address(chromium, server_directory):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    with start_dashboard(server_directory, env=environment | {"HOME": str(server_directory / "home")}) as address:
        yield address


@pytest.fixture
def page(chromium):
    """A blank tab of 1440 x 1000 pixels."""
    with chromium.new_page() as tab:
        yield tab


@pytest.fixture
def open_dashboard(page, server_address):
    """A function that loads a page of a study with selections such as run="minmax", and returns the tab."""

    def load_page(study="", path="", **selections):
        query = urlencode({"study": study, **selections} if study else selections)
        page.goto(f"{server_address}/{path}?{query}")
        expect(page.get_by_role("heading", level=1)).to_be_visible()
        wait_until_idle(page)
        return page

    return load_page


@pytest.fixture
def copy_study(once, tmp_path):
    """A function that returns this test's copy of the study that `build(directory)` creates once and returns."""

    def copy_built_study(build):
        def build_in_directory(directory):
            directory.mkdir()
            assert build(directory) == directory / "study"

        source = once(f"ui-{build.__name__}", build_in_directory)
        return Path(shutil.copytree(source, tmp_path / build.__name__)) / "study"

    return copy_built_study


def build_small_study(directory):
    net = ModelBuilder()
    stem = net.Relu(net.conv(net.input(IMAGE), name="/stem/Conv"), name="/stem/Relu")
    first = net.Relu(net.conv(stem, name="/body/block.0/Conv"), name="/body/block.0/Relu")
    second = net.Add(net.conv(first, name="/body/block.1/Conv"), stem, name="/body/block.1/Add")
    study = collect_study(net.save(directory, net.conv(second, name="head")), generate_normal_samples(*IMAGE))
    calibwb.analyze(study)
    calibwb.analyze(study, name="float-head", base="minmax", overrides=["head=float"])
    return study


@pytest.fixture
def small_study(copy_study):
    """Four convolutions for `ort`, with the current run "minmax" and the experiment "float-head".

    model.onnx and data.npz are beside the study.
    """
    return copy_study(build_small_study)
