from pathlib import Path

import pytest
import torch

from meshwright.errors import InputError
from meshwright.predict import calibration
from meshwright.predict.hardware import BUILT_IN, named

FIXTURE = Path(__file__).parents[1] / "fixtures" / "hardware-v1.toml"
BASED = 'version = 1\nbase = "h100-80gb"\n'


def test_a_file_of_version_1_opens_whole():
    hardware = named(FIXTURE)
    added_since = {"fp8_tflops", "fp8_efficiency", "to_host_gb_per_second"}
    assert hardware.model_fields_set == set(type(hardware).model_fields) - added_since
    assert (hardware.name, hardware.devices_per_host, hardware.tflops) == ("pcie", 4, 756)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_changes_its_base_however_it_is_saved(tmp_path, encoding):
    text = '\r\nVersion = 1\r\n\r\nBASE = " H100 "\r\nMemory-GiB = "94"\r\n'
    (tmp_path / "ours.toml").write_bytes(text.encode(encoding))
    expected = BUILT_IN["h100-80gb"].model_copy(update={"name": "ours", "memory_gib": 94})
    assert named(tmp_path / "ours.toml").model_dump() == expected.model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASED + "memory_gb = 80", 'unknown field "memory_gb" in .* Did you mean "memory_gib"'),
        (BASED + "tflops = -1", "tflops is -1 in"),
        (BASED + "tflops = nan", "tflops is nan in"),
        (BASED + "tflops = true", "tflops is True in"),
        (BASED + "link_efficiency = 80", "link_efficiency is 80 in"),
        (BASED + "devices_per_host = 2.5", "devices_per_host is 2.5 in"),
        (BASED + "tflops = 1\nTFLOPS = 2", '"tflops" is given twice'),
        ("version = 1\nmemory_gib = 80", "has no memory_gb_per_second"),
        ('version = 1\nbase = "b900"', 'base is "b900"'),
        ("version = 2", "has version 2"),
        ("", "has no version"),
        ("{}", "cannot read the hardware file"),
    ],
)
def test_a_wrong_file_names_its_field(tmp_path, text, message):
    (tmp_path / "ours.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        named(tmp_path / "ours.toml")


def test_local_is_measured_once_and_shared_among_the_ranks(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("meshwright.host.count_cores", lambda: 2)
    two = calibration.local(torch.device("cpu"), 2, lambda _: "aten")
    monkeypatch.delattr(calibration, "_measure")
    eight = calibration.local(torch.device("cpu"), 8, lambda _: "aten")
    assert eight.memory_gib == pytest.approx(two.memory_gib / 4)
    assert eight.fp32_tflops == pytest.approx(two.fp32_tflops / 4)
