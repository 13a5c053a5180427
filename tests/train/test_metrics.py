import json
from contextlib import closing

import pytest

from meshwright.errors import InputError
from meshwright.train.events import Stepped
from meshwright.train.metrics import MetricsLog, check_folder

STEP = Stepped(step=1, loss=2.5, grad_norm=1.5, lr=0.1, seconds=2.0, tokens_per_second=8.0)


def test_a_step_is_in_the_file_as_soon_as_it_is_written(tmp_path):
    with closing(MetricsLog(tmp_path / "new" / "run")) as log:
        log.write(STEP)
        assert json.loads((tmp_path / "new/run/metrics.jsonl").read_text()) == vars(STEP)


@pytest.mark.parametrize("use", [check_folder, MetricsLog])
def test_an_earlier_run_is_left_as_it_is(tmp_path, use):
    (tmp_path / "metrics.jsonl").write_text("earlier\n")
    with pytest.raises(InputError, match="already holds a run"):
        use(tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "earlier\n"


def test_a_folder_is_locked_until_its_job_ends(tmp_path):
    with closing(MetricsLog(tmp_path)), pytest.raises(InputError, match="another job"):
        MetricsLog(tmp_path)
    MetricsLog(tmp_path).close()


def test_a_file_is_not_a_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="file is not a folder"):
        check_folder(tmp_path / "file" / "run")


def test_runs_without_a_folder_each_get_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(3):
        MetricsLog(None).close()
    assert len(list(tmp_path.glob("runs/*/metrics.jsonl"))) == 3
