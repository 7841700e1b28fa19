"""The installer, with pip reading a local directory of wheels."""

import re
import socket
import sys
import zipfile

import pytest

from calibwb import InputError
from calibwb.toolchains.installer import Toolchain, install_recipe
from calibwb.toolchains.process import Deadline
from calibwb.toolchains.recipe import InstallRecipe, list_recipe_names, load_recipe

RECIPE = InstallRecipe(
    name="sample",
    title="Sample",
    version="1.0",
    licence="MIT",
    size_gb=0.1,
    python_version=f"{sys.version_info.major}.{sys.version_info.minor}",
    packages=["sample-vendor==1.0"],
    modules=["sample_vendor"],
)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the toolchains are published for Linux")


@pytest.fixture(autouse=True)
def local_index(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "sample_vendor-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("sample_vendor.py", "")
        metadata = "Metadata-Version: 2.1\nName: sample-vendor\nVersion: 1.0\n"
        wheel.writestr("sample_vendor-1.0.dist-info/METADATA", metadata)
        wheel.writestr("sample_vendor-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("sample_vendor-1.0.dist-info/RECORD", "")
    monkeypatch.setenv("CALIBWB_TOOLCHAINS", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))


def test_interrupted_installation_is_replaced():
    toolchain = Toolchain(RECIPE)
    toolchain.python.parent.mkdir(parents=True)
    toolchain.python.write_text("left by a killed installation")
    assert not toolchain.is_installed
    assert install_recipe(RECIPE, Deadline(120)).is_installed
    assert list(toolchain.directory.rglob("sample_vendor.py"))
    assert not Toolchain(RECIPE.replace(packages=["sample-vendor==2.0"])).is_installed


def test_unreachable_index_gives_one_message_and_no_environment(monkeypatch):
    # A bound socket that does not listen refuses every connection.
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{closed_port.getsockname()[1]}/simple")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("PIP_NO_INDEX", "PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(InputError, match=r"package index is unreachable.*sample\.log"):
            install_recipe(RECIPE, Deadline(120))
    assert not Toolchain(RECIPE).directory.exists()


def test_timeout_leaves_only_the_log():
    with pytest.raises(InputError, match=r"timed out after 0\.1 s.*sample\.log"):
        install_recipe(RECIPE, Deadline(0.1))
    assert not Toolchain(RECIPE).directory.exists()


def test_missing_interpreter_and_unsupported_platform(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"needs Python 3\.99"):
        install_recipe(RECIPE.replace(python_version="3.99"), Deadline(120))
    with pytest.raises(InputError, match="published for aix-ppc"):
        install_recipe(RECIPE.replace(platforms=["aix-ppc"]), Deadline(120))


@pytest.mark.parametrize("name", list_recipe_names())
def test_recipe_pins_its_version_and_disables_telemetry(name, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.setenv("PYTHONPATH", "elsewhere")
    recipe = load_recipe(name)
    assert any(item.endswith(f"=={recipe.version}") for item in recipe.packages + recipe.packages_without_dependencies)
    pins = {re.sub(r"\[.*\]", "", item) for item in recipe.packages if "==" in item}
    assert pins <= set(recipe.constraints_path.read_text().splitlines())
    environment = Toolchain(recipe).build_environment()
    assert environment["ORT_DISABLE_TELEMETRY"] == "1" and "PYTHONPATH" not in environment
