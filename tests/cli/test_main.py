import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

from meshwright import Strategy
from meshwright.cli.main import main
from meshwright.data.text.formats import FORMATS
from meshwright.train.config.keys import flag_of
from meshwright.train.config_loader import STRATEGY_KEYS, declared_keys


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "no model is given"),
        ("train --model m --stepz 3", "--steps"),
        ("train --model m --steps many", "steps is 'many'"),
        ("train --model m --set [bold]=1", 'unknown key "[bold]"'),
        ("train --model m --mesh xp=2", '"xp" is not a mesh axis'),
        ("train --model m --data missing.txt", "missing.txt does not exist"),
        ("train --model m --data empty.txt", "empty.txt is empty"),
        ("train --model m --out earlier", "already holds a run"),
        ("train --model m --save-every 0", "save_every is '0'"),
        ("train missing.toml", "cannot read missing.toml"),
        ("plan --model m --mesh dp=3 --devices 8 --json", "needs 3 ranks"),
        ("plan --model m --devices 0", "--devices"),
        ("plan --model m --hardware h900", 'the hardware "h900" is no file'),
        ("plan --model ./missing --json", "./missing does not exist"),
        ("export earlier out", "earlier holds no checkpoint"),
        ("eval earlier", "earlier holds no run"),
        ("prepare --out tokens", "nothing to prepare"),
        ("prepare empty.txt --out tokens", "no tokenizer is given"),
        ("bench --lanes dp,ep", 'no lane "ep"'),
        ("trian", "Did you mean 'train'"),
    ],
)
def test_bad_input_is_one_line_and_status_2(tmp_path, monkeypatch, capfd, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").touch()
    Path("earlier").mkdir()
    Path("earlier/metrics.jsonl").write_text("{}\n")
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    out, err = capfd.readouterr()
    (line,) = err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert (stop.value.code, out) == (2, "")


@pytest.mark.parametrize("command", ["train", "plan"])
def test_each_field_of_strategy_has_a_flag(capsys, command):
    with pytest.raises(SystemExit) as stop:
        main([command, "--help"])
    assert stop.value.code == 0
    words = capsys.readouterr().out.split()
    assert {flag_of(field.name) for field in dataclasses.fields(Strategy)} <= set(words)


@pytest.mark.parametrize("command", ["train", "prepare"])
def test_the_help_names_every_format(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    words = re.findall(r"[\w-]+", re.sub(r"-\n +", "-", capsys.readouterr().out))
    assert FORMATS.keys() <= set(words)


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs/configs.md").read_text()
    assert [key for key in (*declared_keys(), *STRATEGY_KEYS) if f"| `{key}` |" not in manual] == []


def test_the_launching_process_loads_neither_torch_nor_transformers():
    code = "import sys, meshwright.cli.main; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
