"""A remedy is offered only if it is new, deliverable and measured to gain, and its command follows the study."""

import shlex
import shutil

import numpy as np
import pytest
from builders import TOKENS, ModelBuilder, collect_study, compute_outputs, compute_sqnr, generate_normal_samples
from locations import ROOT
from outlier_models import save_outlier_model

import calibwb
from calibwb.analysis.remedy_gain import build_variant
from calibwb.analysis.session import open_session
from calibwb.engine.scheduler import ExecutionConfig
from calibwb.quantization.recipe import LayerOverride, QuantizationRecipe
from calibwb.study.storage import Study


def collect_tokens(model, holdout_seed=2, **settings):
    calibration, holdout = (generate_normal_samples(*TOKENS, count=128, seed=seed) for seed in (1, holdout_seed))
    return collect_study(model, calibration, holdout, **settings)


def measure_in_onnx_runtime(study, run_name):
    calibwb.runs(study, use=run_name)
    path = study.parent / f"{run_name}.onnx"
    calibwb.export(study, format="qdq", out=path)
    models = (study.parent / "model.onnx", path)
    return compute_sqnr(*(next(iter(compute_outputs(model, Study(study).holdout).values())) for model in models))


def test_promised_gain_is_the_gain_in_onnx_runtime(tmp_path):
    study = collect_tokens(save_outlier_model(tmp_path))
    diagnosis = calibwb.analyze(study).diagnoses[0]
    calibwb.analyze(study, base="minmax", name="remedied", overrides=diagnosis.overrides)
    gain_db = measure_in_onnx_runtime(study, "remedied") - measure_in_onnx_runtime(study, "minmax")
    assert gain_db > 3
    assert diagnosis.expected_gain_db == pytest.approx(gain_db, abs=1)


def test_promised_gain_does_not_depend_on_held_out_samples(tmp_path):
    model = save_outlier_model(tmp_path)
    first, second = (calibwb.analyze(collect_tokens(model, seed, name=f"study-{seed}")) for seed in (2, 3))
    assert first.error_db != second.error_db
    assert first.diagnoses[0].expected_gain_db == second.diagnoses[0].expected_gain_db > 3


def test_remedy_that_gains_nothing_is_not_offered(tmp_path):
    """A chain of Neg layers rounds to one grid, so the layers that are not diagnosed repeat the error of the others."""
    net = ModelBuilder()
    y = net.input(TOKENS)
    for _ in range(12):
        y = net.Neg(y)
    calibration = generate_normal_samples(*TOKENS, count=128)
    study = collect_study(net.save(tmp_path, y), calibration, 0.9 * calibration[::-1, :, ::-1], host_split="off")
    run = calibwb.analyze(study)
    diagnosis = run.diagnoses[0]
    assert diagnosis.share > 0.5
    assert (diagnosis.remedy, diagnosis.overrides, diagnosis.expected_gain_db) == ("", [], 0)
    raised = calibwb.analyze(study, overrides=[f"{name}=16" for name in diagnosis.layers])
    assert raised.error_db == pytest.approx(run.error_db, abs=0.5)


def test_remedy_that_gains_only_on_held_out_samples_is_not_offered(tmp_path):
    """The calibration values lie on the input's grid, so a wider type gains nothing on them."""
    net = ModelBuilder()
    model = net.save(tmp_path, net.Neg(net.input(TOKENS), name="output"))
    values = np.random.default_rng(0).uniform(0, 255, (2, 128, *TOKENS)).astype(np.float32)
    study = collect_study(model, values[0].round(), values[1], host_split="off")
    diagnosis = calibwb.analyze(study, overrides=["output=16"]).diagnoses[0]
    assert (diagnosis.layers, diagnosis.remedy) == (["x"], "")
    assert "no clear gain" in diagnosis.no_remedy_reason


def test_remedies_of_silero_keep_their_promise_in_closed_loop(shared, tmp_path):
    settings = {"state": {"stateN": "state"}, "set": {"sr": 16000}, "shape": {"input": [1, 576]}, "stride": 512}
    study = tmp_path / "study"
    model = shared / "onnx" / "silero_vad.onnx"
    calibwb.collect(model, shared / "speech", study, target="rknn", sample_rate=16000, **settings)
    run = calibwb.analyze(study)
    offered = [diagnosis for diagnosis in run.diagnoses if diagnosis.remedy]
    assert 0 < len(offered) < len(run.diagnoses)
    for diagnosis in offered:
        gain_db = calibwb.analyze(study, overrides=diagnosis.overrides).error_db - run.error_db
        assert gain_db == pytest.approx(diagnosis.expected_gain_db, abs=1)


def test_applied_overrides_are_not_offered_again(tmp_path):
    study = collect_tokens(save_outlier_model(tmp_path), target="qnn")
    run = calibwb.analyze(study, overrides=["*=16", "*=w16"])
    assert not [diagnosis for diagnosis in run.diagnoses if diagnosis.remedy]
    assert "already has the overrides" in run.diagnoses[0].no_remedy_reason


@pytest.mark.parametrize("target", ["litert", "warboy"])
def test_undeliverable_overrides_are_not_offered(tmp_path, target):
    diagnosis = calibwb.analyze(collect_tokens(save_outlier_model(tmp_path), target=target)).diagnoses[0]
    assert (diagnosis.remedy, diagnosis.overrides, diagnosis.expected_gain_db) == ("", [], 0)
    assert "applies no override" in diagnosis.no_remedy_reason


@pytest.mark.parametrize("target", ["ort", "rknn", "qnn"])
@pytest.mark.parametrize("override", ["first=16", "second=w16", "first=float", "x=-1:1"])
def test_variant_equals_the_full_simulation(tmp_path, target, override):
    net = ModelBuilder()
    hidden = net.Relu(net.dense(net.input(TOKENS), name="first"))
    study = Study(collect_tokens(net.save(tmp_path, net.dense(net.dense(hidden, name="second"))), target=target))
    session = open_session(study, study.manifest.profile, ExecutionConfig())
    recipes = QuantizationRecipe(), QuantizationRecipe(overrides=[LayerOverride.from_text(override)])
    base, changed = (session.build_simulation(recipe, {}, session.calibrate()) for recipe in recipes)
    inputs = study.holdout.load(range(16)).inputs
    [name] = session.graph.outputs
    np.testing.assert_array_equal(build_variant(base, changed.plan).run(inputs)[name], changed.run(inputs)[name])


def test_stored_run_holds_no_study_path(tmp_path):
    study = collect_tokens(save_outlier_model(tmp_path))
    assert shlex.split(calibwb.analyze(study).diagnoses[0].remedy)[2] == str(study)
    assert str(study) not in (study / "runs" / "minmax" / "run.json").read_text()


def test_remedy_of_a_format_1_study_names_its_present_path(tmp_path):
    study = shutil.copytree(ROOT / "tests" / "stored" / "format-1", tmp_path / "moved study")
    assert shlex.split(Study(study).load_run("minmax").record.diagnoses[0].remedy)[2] == str(study)
