"""The Layers page in Chromium."""

import numpy as np
from browser import expect, wait_until_idle
from builders import IMAGE, ModelBuilder, collect_study, generate_normal_samples

import calibwb
from calibwb.study.storage import Study

ROW_HEIGHT = 35


def click_row(page, row_number):
    position = {"x": 30, "y": ROW_HEIGHT * (row_number + 0.5)}
    page.get_by_test_id("stDataFrame").first.click(position=position)
    wait_until_idle(page)


def search_layers(page, text):
    page.get_by_role("textbox", name="Search").fill(text)
    page.keyboard.press("Enter")
    wait_until_idle(page)


def expect_open_layer(page, name):
    expect(page.get_by_role("heading", level=3)).to_have_text(name)


def test_first_row_opens_its_layer_after_a_search_or_a_link(small_study, open_dashboard):
    producers = {layer.name: layer.reads for layer in Study(small_study).load_run().record.layers}
    names = list(producers)
    page = open_dashboard(small_study, "layers", layer=names[1])
    click_row(page, 1)
    expect_open_layer(page, names[0])
    other = next(name for name in names[1:] if name.startswith("body"))
    search_layers(page, other)
    click_row(page, 1)
    expect_open_layer(page, other)
    page.get_by_role("button", name=producers[other][0]).click()
    expect_open_layer(page, producers[other][0])
    wait_until_idle(page)
    click_row(page, 1)
    expect_open_layer(page, other)


def test_every_point_opens_its_layer(small_study, open_dashboard):
    layers = sorted(Study(small_study).load_run().record.layers, key=lambda layer: layer.position)
    page = open_dashboard(small_study, "layers")
    points = page.get_by_test_id("stVegaLiteChart").first.locator("g.mark-symbol.role-mark path")
    expect(points).to_have_count(len(layers))
    boxes = sorted((point.bounding_box() for point in points.all()), key=lambda box: box["x"])
    for layer, box in reversed(list(zip(layers, boxes, strict=True))):
        # Without padding, the right half of the last point lies outside the area that takes clicks.
        page.mouse.click(box["x"] + box["width"] - 1, box["y"] + box["height"] / 2)
        expect_open_layer(page, layer.name)
        wait_until_idle(page)


def test_layer_shows_its_own_evidence(small_study, open_dashboard):
    diagnosis = max(Study(small_study).load_run().record.diagnoses, key=lambda item: len(item.layers))
    first, second, *_ = diagnosis.layers
    page = open_dashboard(small_study, "layers", layer=second)
    evidence = page.get_by_text("of the error:").locator("..")
    expect(evidence).to_contain_text(f" of {second} ")
    expect(evidence).not_to_contain_text(f" of {first} ")


def build_clipped_study(directory):
    """A range of 1.5 standard deviations clips the first layer, and the pixel columns of `x` are its last axis."""
    net = ModelBuilder()
    flat = net.Reshape(net.input(IMAGE), np.array([1, 64, 8]))
    model = net.save(directory, net.dense(net.dense(flat, 8, 8, name="clipped"), 8, 8))
    study = collect_study(model, generate_normal_samples(*IMAGE), host_split="off")
    calibwb.analyze(study, overrides=["clipped=-1.5:1.5"])
    return study


def test_clipping_and_pixel_columns_are_called_by_their_names(copy_study, open_dashboard):
    study = copy_study(build_clipped_study)
    page = open_dashboard(study, "layers", layer="clipped")
    expect(page.get_by_text("Its error comes from clipping (")).to_be_visible()
    expect(page.get_by_text("of the error: clipping")).to_be_visible()
    expect(page.get_by_text("The scale of")).to_have_count(0)
    page = open_dashboard(study, "layers", layer="x")
    expect(page.get_by_text("Index on the last axis")).to_be_visible()
    expect(page.get_by_text("Channel", exact=True)).to_have_count(0)
    page = open_dashboard(study, "data")
    expect(page.get_by_text("Each row runs along the last axis")).to_be_visible()
