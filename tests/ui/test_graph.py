"""The model graph: its module tree, and the page."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
from browser import click_button, expect, wait_until_idle
from builders import IMAGE, ModelBuilder, collect_study, generate_normal_samples

import calibwb
from calibwb.study.storage import Study
from calibwb.ui import module_graph

MARKUP_NAME = '"]; a -> b <b>&amp; \\N {x} \\'


def create_chain(names):
    return [
        SimpleNamespace(name=name, op="Conv", share=1 / len(names), position=index, reads=names[:index][-1:])
        for index, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["only"],
        [f"Conv_{index}" for index in range(600)],
        [f"model.blocks.{index // 3}/op{index}" for index in range(300)],
        ["a", "a.b", "a/b", "a.b.", "a..b", ".", "..", "c/", "c//"],
    ],
)
def test_every_layer_is_in_exactly_one_visible_node(names):
    root = module_graph.build_module_tree(create_chain(names))
    nodes = list(root.walk_subtree())
    assert len({node.id for node in nodes}) == len(nodes)
    assert max(len(node.children) for node in nodes) <= 16
    for expanded in (set(), module_graph.select_default_modules(root, 15), {node.id for node in nodes}):
        visible = root.list_visible_nodes(expanded)
        assert sorted(layer.name for node in visible for layer in node.layers) == sorted(names)
    assert {(source.name, reader.name) for source, reader in module_graph.list_edges(visible)} == set(pairwise(names))


def test_modules_collapse_and_layers_open(open_dashboard, small_study):
    layers = Study(small_study).load_run().record.layers
    body = [layer for layer in layers if layer.name.startswith("body")]
    body_share = sum(layer.share for layer in body)
    page = open_dashboard(small_study, "graph")
    nodes = page.locator("g.node")
    expect(nodes).to_have_count(len(layers))
    click_button(page, "Collapse all")
    module = nodes.filter(has_text=f"{len(body)} layers")
    expect(module).to_contain_text(f"{len(body)} layers · {body_share:.1%}")
    expect(module.locator("polygon")).to_have_attribute("fill", module_graph.compute_fill_color(body_share))
    # x -> stem -> body -> head; the residual connection joins the edge from stem.
    expect(page.locator("g.edge")).to_have_count(3)
    module.click()
    page.locator("g.cluster").get_by_text("body.block ·").last.click()
    expect(page.locator("g.cluster")).to_have_count(0)
    wait_until_idle(page)
    module.press("Enter")
    expect(module).to_have_count(0)
    wait_until_idle(page)
    nodes.filter(has_text="head").click()
    page.get_by_role("link", name="Open this layer").click()
    expect(page.get_by_role("heading", name="head", exact=True)).to_be_visible()
    wait_until_idle(page)
    page.go_back()
    expect(page.get_by_role("link", name="Open this layer")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("link", name="Open this layer")).to_have_count(0)
    page.go_back()
    expect(module).to_be_visible()


def test_layer_names_stay_text(open_dashboard, tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.conv(net.input(IMAGE), name=MARKUP_NAME))
    study = collect_study(model, generate_normal_samples(*IMAGE))
    calibwb.analyze(study)
    page = open_dashboard(study, "graph")
    expect(page.locator("g.node")).to_have_count(2)
    assert MARKUP_NAME in page.locator("g.node text").all_text_contents()


def test_wide_graph_scrolls_at_full_size(open_dashboard, tmp_path):
    net = ModelBuilder()
    image = net.input(IMAGE)
    branches = [net.conv(image, name=f"a_branch_with_a_long_name_{index}") for index in range(10)]
    study = collect_study(net.save(tmp_path, net.Concat(*branches, axis=1)), generate_normal_samples(*IMAGE, count=16))
    calibwb.analyze(study)
    page = open_dashboard(study, "graph")
    for index in (0, 9):
        label = page.locator("g.node text").filter(has_text=f"name_{index}")
        label.scroll_into_view_if_needed()
        expect(label).to_be_in_viewport(ratio=0.9)
        assert label.bounding_box()["height"] >= 14
