"""The verdict, the JSON and the page."""

import json
from html.parser import HTMLParser

import pytest
import torch
from support.compare import sgd
from support.small import mse, vectors
from torch import nn
from verification.faults import summing

import meshwright as mw

NAME = "<img src=x onerror=\"document['title']='run'\">$\\frac{&amp;\x1b[2J"


@pytest.fixture(scope="module")
def report():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.add_module(NAME, nn.Linear(6, 6))

        def forward(self, x, y):
            return getattr(self, NAME)(x)

    with pytest.MonkeyPatch.context() as monkeypatch:
        summing(monkeypatch, f"{NAME}.weight", lambda term, total: 2 * total)
        torch.manual_seed(0)
        return mw.verify(Net, sgd, vectors(), {"dp": 2}, loss_fn=mse)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(source)

    def handle_data(self, data):
        self.text += data

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def test_the_verdict_names_the_difference_and_cannot_steer_a_terminal(report):
    lines = str(report).splitlines()
    assert lines[-1] == "DIFFERENT: dynamic and static are not the one-device run"
    assert "  pattern it is twice the reference, and dp is 2" in lines
    assert "\x1b" not in str(report) and "\\x1b[2J.weight" in str(report)


def test_the_json_has_the_difference_and_every_tensor(report):
    answer = json.loads(report.to_json())
    assert (answer["version"], answer["same"], answer["mesh"]) == (1, False, {"dp": 2})
    found = answer["first_difference"]
    assert (found["step"], found["module"], found["ranks"]) == (1, NAME, [0, 1])
    assert found["error"] == pytest.approx(1, rel=1e-5)
    wrong = [check for check in answer["runs"]["static"]["tensors"] if not check["passed"]]
    assert [(check["kind"], check["tensor"]) for check in wrong] == [("gradient", f"{NAME}.weight")]


def test_the_page_holds_its_plots_and_shows_markup_as_text(report, tmp_path):
    page = Page(report.save(tmp_path).read_text())
    assert page.text.count(NAME) >= 4
    sources = [attributes.get("src") or attributes.get("href") for _, attributes in page.tags]
    assert [source[:15] for source in sources if source] == ["data:image/png;"] * 3
    pictures = sorted(path.name for path in tmp_path.glob("*.png"))
    assert pictures == ["errors.png", "loss-differences.png", "loss.png"]
    with pytest.raises(mw.InputError, match="cannot write"):
        report.save(tmp_path / "loss.png")
