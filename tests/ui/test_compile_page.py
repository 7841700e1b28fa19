"""The Compile page, with ONNX Runtime as the toolchain."""

import zipfile

from browser import click_button, expect, wait_for_job

import calibwb


def download_file(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return download.value


def test_compiler_directory_downloads_only_while_intact(open_dashboard, small_study):
    compiler = small_study / "compiler"
    expected = {str(file.relative_to(small_study)): file.read_bytes() for file in compiler.rglob("*") if file.is_file()}
    (compiler / "outside").symlink_to(small_study.parent / "data.npz")
    page = open_dashboard(small_study, "compile", run="float-head")
    expect(page.get_by_text("This is not the selected run")).to_be_visible()
    with zipfile.ZipFile(download_file(page, "Download compiler/").path()) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == expected

    (compiler / "compile.py").write_text("print('another model')\n")
    page.reload()
    expect(page.get_by_text("compiler-changed at")).to_be_visible()
    expect(page.get_by_role("button", name="Download compiler/")).to_have_count(0)
    click_button(page, "Write compiler/ again")
    expect(page.get_by_role("button", name="Download compiler/")).to_be_visible()


def test_compilation_is_shown_until_it_is_out_of_date(open_dashboard, small_study):
    page = open_dashboard(small_study, "compile")
    page.get_by_role("button", name="Compile", exact=True).click()
    wait_for_job(page, "Compilation")
    expect(page.get_by_test_id("stAlertContentSuccess")).to_contain_text("Run 'minmax', with")
    (artifact,) = (small_study / "toolchain" / "1" / "artifact").iterdir()
    assert download_file(page, artifact.name).path().read_bytes() == artifact.read_bytes()

    calibwb.runs(small_study, use="float-head")
    page.reload()
    expect(page.get_by_text("This compilation is out of date")).to_be_visible()
    expect(page.get_by_test_id("stAlertContentSuccess")).to_have_count(0)
    expect(page.get_by_role("button", name=artifact.name)).to_have_count(0)
