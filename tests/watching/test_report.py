import io
import itertools
import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.watching.reference import Apply, mlp, report_of, squared

MARKUP = "<img src=x onerror=alert(1)></script>[red]&amp;{{7*7}}é"


@pytest.fixture(scope="module")
def report():
    model = mlp(1)
    model.insert(2, Apply(lambda x: (x * 0).sqrt() + x))
    model.add_module(MARKUP, nn.Linear(4, 4))
    model.add_module("cut", Apply(lambda x: x))
    return report_of(model, squared(torch.randn(8, 32)), steps=1)


def test_before_any_backward(tmp_path):
    report = gw.watch(mlp()).report()
    assert (report.step, report.layers, report.findings) == (None, {}, [])
    report.show(out := io.StringIO())
    for text in (str(report), out.getvalue(), report.save(tmp_path / "r.html").read_text("utf-8")):
        assert "no backward pass has been watched yet" in text


def test_the_tables_hold_each_layer_and_finding_as_text(report):
    report.show(out := io.StringIO())
    for text in (str(report), out.getvalue()):
        row = next(line for line in text.splitlines() if MARKUP in line)
        assert f"{report.layers[MARKUP].param_grad_norm:.2e}" in row
        assert "<- non_finite" in text
        assert "non_finite at 2" in text


def test_a_notebook_gets_light_escaped_html(report):
    html = report._repr_html_()
    assert "&lt;img" in html
    assert "<img" not in html
    assert "<script" not in html


def test_json_is_strict_and_versioned(report, tmp_path):
    text = report.save(tmp_path / "new" / "report.json").read_text("utf-8")
    data = json.loads(text, parse_constant=pytest.fail)
    assert data["version"] == 2
    assert list(data["layers"]) == list(report.layers)
    assert data["layers"]["0"]["param_grad_norm"] == "NaN"
    assert math.isnan(report.to_dict()["layers"]["0"]["param_grad_norm"])
    assert data["layers"]["3"] == report.to_dict()["layers"]["3"]
    assert data["layers"]["3"]["history"]["param_grad_norm"] == [report.layers["3"].param_grad_norm]
    assert data["findings"][0]["message"] == report.findings[0].message


def test_a_saved_report_loads_as_it_was(report, tmp_path):
    loaded = gw.Report.load(report.save(tmp_path / "report.json"))
    assert (loaded.to_json(), str(loaded)) == (report.to_json(), str(report))
    assert math.isnan(loaded.layers["0"].param_grad_norm)


def test_format_1_keeps_opening():
    # A step of a Linear(2, 2) with weights 10, then a step whose loss is infinite.
    report = gw.Report.load(Path(__file__).with_name("report_v1.json"))
    layer = report.layers["0"]
    assert layer.history["grad_output_norm"] == [pytest.approx(math.hypot(60, 60)), math.inf]
    assert (layer.type, layer.param_grad.non_finite, layer.grad_input) == ("Linear", 6, None)
    assert [(f.kind, f.where, f.layers) for f in report.findings] == [("non_finite", "0", ("0",))]
    assert "non_finite at 0" in str(report)
    assert "Layers over steps" in report.to_html()


def test_format_2_keeps_opening():
    # Two steps of SGD on a Linear(2, 1), with the inputs (3, 4) and (6, 8).
    report = gw.Report.load(Path(__file__).with_name("report_v2.json"))
    assert (report.steps, report.optimizer_steps, report.total_grad_norm) == (2, 2, 10)
    assert (
        report.total_grad_norm_history == report.layers["0"].history["param_grad_norm"] == [5, 10]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"version": 3}', "format 3"), ('{"version": 1}', "not a whole"), ("[", "not a whole")],
)
def test_another_file_is_refused(tmp_path, text, message):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(gw.GradwireError, match=f"other.json.*{message}"):
        gw.Report.load(tmp_path / "other.json")


def test_an_unknown_format(report, tmp_path):
    with pytest.raises(gw.GradwireError, match=r"\.html, \.json or \.txt"):
        report.save(tmp_path / "report.pdf")


def test_scalars_are_flat_floats(report):
    scalars = report.scalars("grad")
    assert scalars["grad/param_grad_norm/3"] == report.layers["3"].param_grad_norm
    assert scalars["grad/findings"] == 1
    assert "grad/param_grad_norm/1" not in scalars
    assert {type(value) for value in scalars.values()} == {float}


def test_tensorboard_reads_back_what_was_written(report, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "a") as writer:
        report.to_tensorboard(writer, step=40)
    report.to_tensorboard(tmp_path / "b")
    for folder, step in (("a", 40), ("b", 0)):
        events = EventAccumulator(str(tmp_path / folder)).Reload()
        (event,) = events.Scalars("gradwire/grad_output_norm/3")
        assert event.step == step
        assert event.value == pytest.approx(report.layers["3"].grad_output_norm)
        (text,) = events.Tensors("gradwire/report/text_summary")
        assert b"non_finite at 2" in text.tensor_proto.string_val[0]


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def opened(browser, tmp_path):
    page, trouble = browser.new_page(offline=True, viewport={"width": 1280, "height": 900}), []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    url = (tmp_path / "report.html").as_uri()
    page.on(
        "request",
        lambda r: r.url == url or r.url.startswith(("data:", "blob:")) or trouble.append(r.url),
    )

    def open_(report):
        report.save(tmp_path / "report.html")
        page.goto(url)
        page.wait_for_selector("#flow .scatterlayer .point", state="attached")
        page.wait_for_selector("#heat .hm image", state="attached")
        return page

    yield open_
    page.close()
    assert trouble == []


@pytest.mark.slow
def test_the_page_draws_offline_and_names_stay_text(report, opened):
    page = opened(report)
    parts = (".finding", "#flow", "#heat", "table")
    tops = [page.locator(part).bounding_box()["y"] for part in parts]
    assert tops == sorted(tops)
    assert "non_finite at 2" in page.inner_text(".finding")
    assert MARKUP in page.locator("tbody td:first-child").all_inner_texts()
    for axis in ("#flow .xtick text", "#heat .ytick text"):
        assert any(text.endswith(MARKUP[-28:]) for text in page.locator(axis).all_text_contents())
    assert page.locator("img").count() == 0
    drawn = page.evaluate("document.getElementById('flow').data[0].y")
    assert drawn[3] == pytest.approx(report.layers["3"].grad_output_norm)
    page.locator("#heat .updatemenu-button", has_text="parameter gradient").click()
    page.wait_for_function("document.getElementById('heat').data[4].visible === true")


@pytest.mark.slow
def test_the_page_stays_readable_with_a_thousand_layers(opened):
    layers = [nn.LayerNorm(4) for _ in range(1000)]
    for layer in layers[::25]:
        layer.unused = nn.Parameter(torch.ones(1))
    model, factors = nn.Sequential(*layers), iter([1, math.nan])
    report = report_of(model, lambda m: m(torch.randn(8, 4))[:, 0].sum() * next(factors), steps=2)
    page = opened(report)
    assert (page.locator(".finding").count(), page.locator(".finding:visible").count()) == (41, 5)
    assert page.evaluate("document.getElementById('flow').data[0].y[999]") == pytest.approx(8**0.5)
    assert page.locator("tbody tr").count() == 1000
    assert page.evaluate("document.documentElement.scrollHeight") < 3000
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280
    boxes = [tick.bounding_box() for tick in page.locator("#heat .ytick text").all()]
    boxes.sort(key=lambda box: box["y"])
    assert len(boxes) > 10
    assert all(a["y"] + a["height"] <= b["y"] for a, b in itertools.pairwise(boxes))
    page.fill("#filter", "99")
    assert page.locator("tbody tr:visible").count() == sum("99" in str(i) for i in range(1000))
