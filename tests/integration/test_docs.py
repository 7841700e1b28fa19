"""The manual's commands, links and examples, and the installed package."""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest
from builders import run_cli
from locations import ROOT

import calibwb

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def blocks(page):
    return re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text())


@pytest.mark.parametrize(
    ("page", "needs_hub"),
    [*((page, False) for page in PAGES if blocks(page)), (PAGES[0], True)],
    ids=lambda x: getattr(x, "name", x),
)
def test_documented_commands(page, needs_hub, demo_source, tmp_path, request):
    shutil.copytree(demo_source, tmp_path / "demo-study"), shutil.copytree(ROOT / "data", tmp_path / "data")
    if needs_hub:
        request.getfixturevalue("hub")("ttm")
        (tmp_path / "ETTh1.csv").symlink_to(request.getfixturevalue("shared") / "timeseries" / "ETTh1.csv")
    for language, code in (block for block in blocks(page) if ("hf:" in block[1]) == needs_hub):
        for words in (
            [["python", "-c", code]]
            if language == "python"
            else (shlex.split(line, comments=True) for line in code.splitlines())
        ):
            python(*(words[1:] if words[0] == "python" else ["-m", *words]), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / path).read_text().lower()


def test_the_example_series_is_the_demos(series):
    assert (ROOT / "data" / "synthetic.csv").read_text() == series.read_text()


@pytest.mark.parametrize(
    ("example", "model", "arguments", "printed"),
    [
        ("forecaster", "ttm", ["timeseries/ETTh1.csv"], r"\[1, 8, 64\](?s:.*)verdict pass"),
        pytest.param("image_model", "resnet", ["images", 4], "labels equal to FP32", marks=pytest.mark.slow),
        pytest.param("speech_model", "whisper", ["speech", 2], r"wer: FP32 [\d.]+%, INT8", marks=pytest.mark.slow),
        ("text_model", "minilm", ["text/sst2_dev.tsv", 16], r"Expected \+.*measured \+"),
    ],
)
def test_examples_on_real_data(example, model, arguments, printed, hub, shared, tmp_path):
    hub(model)
    assert re.search(
        printed, python(ROOT / "examples" / f"{example}.py", shared / arguments[0], *arguments[1:], cwd=tmp_path)
    )


def test_the_capture_example(tmp_path):
    assert re.search(r"add +add", python(ROOT / "examples" / "fx_capture.py", cwd=tmp_path))


def test_the_detection_metric(shared, tmp_path):
    calibwb.collect(
        shared / "onnx" / "ultraface_rfb_320.onnx",
        shared / "images",
        tmp_path / "study",
        mean=127,
        std=128,
        samples=8,
        holdout=40,
    )
    metric = f"{ROOT / 'examples' / 'detection_metric.py'}:matched_detections"
    good, ruined = (
        calibwb.analyze(tmp_path / "study", metric=metric, overrides=changes).metrics[0]
        for changes in ([], ["input=-500:500"])
    )
    assert good.fp32 == 1 and ruined.int8 < good.int8


def test_the_wheel_holds_every_file(tmp_path):
    python("-m", "build", "--wheel", "--outdir", tmp_path, cwd=ROOT)
    files = {
        path.relative_to(ROOT).as_posix() for path in (ROOT / "calibwb").rglob("*.*") if "__pycache__" not in path.parts
    }
    assert files <= set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert run_cli("--version").stdout == f"calibwb {calibwb.__version__}\n"
