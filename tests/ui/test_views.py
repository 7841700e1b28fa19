"""Single pages, run without a browser."""

import pytest
from builders import IMAGE, ModelBuilder, collect_study, generate_normal_samples
from streamlit.testing.v1 import AppTest

import calibwb


def create_study(directory, target):
    net = ModelBuilder()
    model = net.save(directory, net.conv(net.conv(net.input(IMAGE)), name="head"))
    study = collect_study(model, generate_normal_samples(*IMAGE), target=target)
    calibwb.analyze(study)
    return study


def run_page(view, study):
    page = AppTest.from_string(f"from calibwb.ui.views import {view}\n{view}.show_page()", default_timeout=120)
    page.session_state["study"] = str(study)
    page.session_state["run"] = "minmax"
    return page.run()


@pytest.mark.parametrize(
    ("target", "precision", "method", "is_deliverable"),
    [
        ("rknn", "16", "mse", True),
        ("rknn", "w16", None, False),
        ("aries", "float", None, False),
        ("aries", "16", "mse", False),
    ],
)
def test_what_if_warns_of_undeliverable_settings(tmp_path, target, precision, method, is_deliverable):
    page = run_page("what_if", create_study(tmp_path, target))
    assert not page.warning
    page.multiselect[0].set_value(["head"])
    page.radio[0].set_value(precision)
    page.selectbox[0].set_value(method).run()
    assert not page.exception
    assert bool(page.warning) != is_deliverable
