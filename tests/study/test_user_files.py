"""No command deletes or replaces a file of the user's, a result or an approval unless it is asked to."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import ModelBuilder, collect_study, generate_normal_samples, get_finding_codes

import calibwb
from calibwb.common.destinations import write_destination
from calibwb.study.replacement import replace_study
from calibwb.study.storage import Study

USER_FILES = [
    "notes.txt",
    "review/signed.pdf",
    "device/outputs/0.npy",
    "runs/notes.txt",
    "cache/partial-notes.npz",
    "exports/mine.onnx",
    "data/labels.csv",
    ".notes.partial/draft",
    "runs/.minmax.0123abcd.partial/old/draft",
]


@pytest.fixture(scope="module")
def study_template(tmp_path_factory):
    builder = ModelBuilder()
    model = builder.save(tmp_path_factory.mktemp("files"), builder.dense(builder.input((1, 16)), name="y"))
    calibwb.analyze(collect_study(model, generate_normal_samples(1, 16), task="none"))
    return model.parent


@pytest.fixture
def study(study_template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(study_template, tmp_path / "copy"))
    return Path("study")


def write_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"user's {name}")


def list_lost_files(directory, names):
    paths = {name: directory / name for name in names}
    return [name for name, path in paths.items() if not path.is_file() or path.read_text() != f"user's {name}"]


def collect_again(**options):
    return calibwb.collect("model.onnx", "data.npz", "study", overwrite=True, target="ort", task="none", **options)


def test_commands_keep_user_files_in_a_study(study):
    names = [*USER_FILES, "runs/minmax/notes.txt", "compiler/model.mxq", "host/app.py"]
    write_files(study, names)
    np.save("outputs.npy", generate_normal_samples(1, 16, count=len(Study(study).holdout)))
    calibwb.analyze(study)
    for _ in range(2):
        calibwb.compare(study, "outputs.npy")
        calibwb.signoff(study)
        calibwb.export(study)
    calibwb.decide(study, "rejected", "Ann")
    assert list_lost_files(study, names) == []


def test_user_files_with_calibwb_names_are_kept(study):
    names = ["review/report.html", "device/scores.npz", "runs/mine/plan.json"]
    write_files(study, names)
    for call in (lambda: calibwb.compare(study, "data.npz"), lambda: calibwb.analyze(study, name="mine")):
        with pytest.raises(calibwb.InputError, match=r"scores\.npz|plan\.json"):
            call()
    calibwb.signoff(study)
    assert list_lost_files(study, names[1:]) == []
    assert (study / "review" / "report.html.backup-1").read_text() == "user's review/report.html"


def test_linked_directory_stays_a_link(study):
    write_files(Path("elsewhere"), ["signed.pdf"])
    (study / "review").symlink_to(Path("elsewhere").resolve())
    calibwb.signoff(study)
    assert (study / "review").is_symlink() and Path("elsewhere/report.json").exists()
    collect_again()
    assert list_lost_files(Path("elsewhere"), ["signed.pdf"]) == []


def test_overwrite_keeps_the_log_and_user_files_and_names_the_backup(study):
    write_files(study, [*USER_FILES, "compiler/model.mxq"])
    calibwb.signoff(study)
    calibwb.decide(study, "approved", "Ann", "For the pilot")
    (backup,) = (item for item in collect_again(seed=1).findings if item.code == "study-backup")
    assert "study.backup-1" in backup.message and calibwb.verify("study.backup-1").intact
    assert list_lost_files(study, USER_FILES) == list_lost_files(Path("study.backup-1"), ["compiler/model.mxq"]) == []
    calibwb.analyze(study)
    calibwb.signoff(study)
    calibwb.decide(study, "rejected", "Ben")
    result = calibwb.verify(study)
    assert result.intact and [(item.name, bool(item.stale)) for item in result.decisions] == [
        ("Ann", True),
        ("Ben", False),
    ]


@pytest.mark.parametrize(
    "edited", [None, "host/infer.py", "compiler/compile.py", "runs/minmax/adjusted.npz", "toolchain/1/compile.log"]
)
def test_overwrite_makes_a_backup_only_of_what_cannot_be_reproduced(study, edited):
    write_files(study, ["notes.txt", edited or "review/signed.pdf"])
    assert ("study-backup" in get_finding_codes(collect_again())) == Path("study.backup-1").exists() == bool(edited)


def test_overwrite_keeps_a_tuned_run_in_the_backup(study):
    tuned = calibwb.tune(study, name="tuned")
    collect_again()
    assert Study("study.backup-1").load_run("tuned").record.outputs == tuned.outputs


def test_file_in_place_of_a_directory_is_kept(study):
    write_files(study, ["review"])
    with pytest.raises(calibwb.InputError, match="is a file"):
        calibwb.signoff(study)
    assert list_lost_files(study, ["review"]) == []


def test_overwrite_reads_inputs_kept_in_the_study(study):
    shutil.copy("data.npz", study / "data" / "mine.npz")
    shutil.copy("model.onnx", study)
    calibwb.collect(study / "model.onnx", study / "data" / "mine.npz", study, overwrite=True, task="none")
    assert (study / "data" / "mine.npz").read_bytes() == Path("data.npz").read_bytes()
    assert (study / "model.onnx").read_bytes() == Path("model.onnx").read_bytes()


def test_directory_of_another_program_is_not_a_study(study):
    names = ["study.json", "results.csv"]
    write_files(Path("unrelated"), names)
    with pytest.raises(calibwb.InputError, match="already exists"):
        calibwb.collect("model.onnx", "data.npz", "unrelated", overwrite=True)
    assert list_lost_files(Path("unrelated"), names) == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("rename_count", [1, 2, 3])
@pytest.mark.parametrize("names", [["notes.txt"], ["notes.txt", "compiler/model.mxq"]])
def test_replacement_survives_a_kill_after_any_rename(study, rename_count, names):
    shutil.copytree(study, "fresh")
    write_files(study, names)
    if (process_id := os.fork()) == 0:
        renames = []

        def wrap_with_exit(rename):
            def rename_and_count(*paths):
                renames.append(rename(*paths))
                if len(renames) == rename_count:
                    os._exit(9)

            return rename_and_count

        try:
            os.rename = wrap_with_exit(os.rename)
            os.replace = wrap_with_exit(os.replace)
            with replace_study(study, overwrite=True) as replacement:
                shutil.copytree("fresh", replacement.directory, dirs_exist_ok=True)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == 9
    assert Study(study).list_run_names() == ["minmax"]
    assert list_lost_files(study, names[:1]) == []
    assert list_lost_files(Path("study.backup-1"), list_lost_files(study, names)) == []


@pytest.mark.parametrize(
    "write",
    [
        lambda **options: calibwb.export("study", "out.onnx", **options),
        lambda **options: calibwb.check("model.onnx", fix="out.onnx", **options),
        lambda **options: calibwb.capture_study("study", ["y"], "out.onnx", **options),
    ],
    ids=["export", "check", "capture"],
)
def test_destination_is_replaced_only_if_calibwb_wrote_it(study, write):
    for _ in range(2):
        write_files(Path(), ["out.onnx"])
        with pytest.raises(calibwb.InputError, match="`overwrite=True`"):
            write()
        assert list_lost_files(Path(), ["out.onnx"]) == []
        write(overwrite=True)
        calibwb.analyze(study, method="mse")
        write()


def test_destination_protects_side_files_and_other_commands_outputs(tmp_path):
    def write(command, *names):
        with write_destination(tmp_path / "a.onnx", command) as temporary:
            for name in names:
                temporary.with_name(name).write_text(command)

    write("import", "a.onnx")
    write_files(tmp_path, ["a.onnx.data"])
    with pytest.raises(calibwb.InputError, match=r"a\.onnx\.data already"):
        write("import", "a.onnx", "a.onnx.data")
    with pytest.raises(calibwb.InputError, match=r"a\.onnx already"):
        write("export", "a.onnx")
    assert (tmp_path / "a.onnx").read_text() == "import" and list_lost_files(tmp_path, ["a.onnx.data"]) == []
