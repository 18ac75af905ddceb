import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from tests.tables.samples import make_houses
from tinygrad_mlp import tables


class ParsedPage(HTMLParser):
    """Collects the text of each tag and every referenced URL."""

    def __init__(self, html):
        super().__init__()
        self.texts, self.urls = {}, []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.texts.setdefault(tag, [])
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.setdefault(self.lasttag, []).append(data)


def test_report_is_complete_and_self_contained(run):
    page = ParsedPage(tables.report(run))
    task_section = "Confusion matrix" if run.model.classes else "Predicted against actual"
    assert {"Diagnosis", "Learning curves", "Search", "Columns", task_section} < set(
        page.texts["h2"]
    )
    assert page.urls and all(url.startswith("data:") for url in page.urls)


def test_report_script_reproduces_run(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = tables.report(run)
    exec(ParsedPage(page).texts["code"][0], {})
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == page
    reloaded = tables.load_model("model.safetensors")
    assert reloaded.predict(run.table).equals(run.model.predict(run.table))


@pytest.mark.parametrize("target", ["porte", "valor"])
def test_report_escapes_markup(make_table, target):
    name, label = "<script>'$\\frac$'</script>", '<iframe src="x">&amp;'
    frame = make_houses().replace({"grande": label, "Belém": label}).rename(columns={target: name})
    page = ParsedPage(tables.report(tables.fit_table(make_table(frame), name, hidden=[])))
    assert {"script", "iframe"}.isdisjoint(page.texts)
    assert name in page.texts["td"] and repr(name) in page.texts["code"][0]
    svg = ElementTree.fromstring(base64.b64decode(page.urls[0].partition(",")[2]))
    assert label in page.texts["th"] if target == "porte" else name in svg.itertext()


def test_report_does_not_overwrite_table(runs):
    with pytest.raises(tables.TableError, match="overwrite"):
        tables.report(runs["regression"], runs["regression"].table.path)


def test_report_has_interval_boosting_and_inspection(run):
    page = ParsedPage(tables.report(run))
    assert {"Which columns matter", "Partial dependence"} < set(page.texts["h2"])
    assert {"95% interval", "boosting"} < set(page.texts["th"])
    titles = (
        {"ROC", "Precision-recall", "Calibration"} if run.model.classes else {"actual - predicted"}
    )
    assert titles | {"área"} < list_figure_texts(page)


def test_skewed_target_is_plotted_on_a_log_scale(make_table):
    frame = make_houses(400)[["área"]].eval("y = exp((área / 1000) ** 2)")
    page = ParsedPage(tables.report(tables.fit_table(make_table(frame), "y", hidden=[])))
    assert "actual / predicted (log scale)" in list_figure_texts(page)


def list_figure_texts(page):
    figures = [ElementTree.fromstring(base64.b64decode(url.partition(",")[2])) for url in page.urls]
    return {text for figure in figures for text in figure.itertext()}
