import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from cli.harness import read_metrics, run

CHECKOUT = Path(__file__).parents[2]


def wheel(folder):
    subprocess.check_call(
        [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, CHECKOUT]
    )
    return next(folder.glob("meshwright-*.whl"))


def git_url(folder):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_trains_outside_the_checkout(tiny_folder, tmp_path, package):
    home = tmp_path / "env"
    venv.create(home, with_pip=True)
    python = home / "bin/python"
    subprocess.check_call([python, "-m", "pip", "install", "--no-deps", package(tmp_path)])
    # The dependencies are borrowed. A folder named in a .pth file has its own .pth files
    # ignored, so the editable install of the checkout does not come with them.
    site = next(home.glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    found = run("-c", "import meshwright; print(meshwright.__file__)", program=[python], cwd=home)
    assert Path(found.stdout.strip()).is_relative_to(site)
    assert (site / "meshwright/py.typed").exists()

    options = ("--model", tiny_folder, "--steps", 2, "--seq-len", 16, "--out", "run")
    result = run("train", *options, program=[home / "bin/meshwright"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [1, 2]
