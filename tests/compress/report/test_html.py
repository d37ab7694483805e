import html
import re

import numpy as np
import onnx
import pytest

from ndspark.compress import compress, sweep
from ndspark.compress.report.html import render
from ndspark.compress.report.sentences import describe_rows
from tests.browser import chromium

HOSTILE = '</svg><script>document.title="ran"</script><img src=x>&amp;'


@pytest.fixture(scope="module")
def model():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        mlp (float[N, 32] x) => (float[N, 4] logits) {
            hidden = MatMul(x, a)
            active = Relu(hidden)
            logits = MatMul(active, b)
        }""")
    model.graph.node[0].name = HOSTILE
    rng = np.random.default_rng(0)
    for name, shape in {"a": (32, 48), "b": (48, 4)}.items():
        weight = rng.normal(size=shape).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def test_the_page_in_a_browser(model, tmp_path):
    x = np.random.default_rng(1).normal(size=(300, 32)).astype("f4")
    data = {"x": x, "label": np.arange(300) % 4}
    result = sweep(model, [0.8, 0.6, 0.4], data=data, label="label", methods=["factorise"])[1]
    (tmp_path / "report.html").write_text(result._repr_html_(), "utf-8")
    page = chromium(tmp_path / "report.html", "--dump-dom")

    tags = set(re.findall(r"<(\w+)", page))
    assert not tags & {"script", "img", "link", "iframe"}
    assert f"<td>{html.escape(HOSTILE, quote=False)}<small>" in page.partition("<details>")[2]
    assert "<details open" not in page
    report = result.report
    for side in ("before", "after", "plain_int8"):
        assert f"<td>{report[side]['accuracy']:.2f}%</td>" in page
    assert "not cut: it has fewer than 8 channels" in page
    size, latency, heat = re.findall(r"<svg.*?</svg>", page, re.DOTALL)
    for chart in (size, latency):
        assert (
            len(re.findall("<circle[^>]*><title>", chart)) == 5
        )  # three results, the original, int8
        assert len(re.findall("<circle[^>]*></circle><text", chart)) == 3  # the legend
    assert heat.count("<title>") == len(report["layers"][0]["sensitivity"]) > 3


@pytest.mark.parametrize("keep", [None, 0.5, 1.0])
def test_a_report_with_no_data(model, keep):
    page = render(compress(model, keep=keep).report)
    assert "Data would do better" in page
    assert not re.search(r"\b(None|nan|inf)\b", page)


def test_the_rows_that_only_confirm_a_drop_are_not_counted_as_measured():
    report = {"fitted_queries": None, "query_key": None}
    report |= {"rows": {"fit": 1024, "held_out": 667}, "confirmation": None}
    assert describe_rows(report) == "Fitted on 1,024 rows, and measured on 667 others."
    report["confirmation"] = {"rows": 333}
    assert describe_rows(report) == "Fitted on 1,024 rows, and measured on 334 others."
