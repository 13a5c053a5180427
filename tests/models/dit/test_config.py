import codecs
import dataclasses
import json
import subprocess
import sys

import pytest

from meshwright.errors import InputError
from meshwright.models.dit.config import DiTConfig, LargeDiTConfig
from meshwright.models.dit.source import SIZES, is_dit, load_config, parse


def written(folder, name, keys):
    (folder / name).write_text(keys if isinstance(keys, str) else json.dumps(keys))
    return folder / name


def test_the_files_name_says_which_model_it_is(tmp_path):
    folder = tmp_path / "LargeDiT"
    folder.mkdir()
    keys = {"num_layers": 3, "out_channels": 8}
    assert load_config(written(folder, "DiT_S.json", keys)) == DiTConfig(num_layers=3)
    large = load_config(written(folder, "LargeDiT_S.json", {**keys, "use_fused_rms_norm": False}))
    assert large == LargeDiTConfig(num_layers=3)
    assert (large.num_attention_heads, large.attention_head_dim, large.qk_norm) == (16, 96, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ('"true"', '"false"'), ('"True"', '"False"')])
def test_untidy_files_read_like_clean_ones(tmp_path, encoding, yes, no):
    text = f'{{\r\n"learn_sigma": {yes},\r\n"qk_norm": {no}, "num_layers": "2"\r\n}}\r\n'
    (tmp_path / "LargeDiT.json").write_bytes(codecs.encode(text, encoding))
    clean = LargeDiTConfig(qk_norm=False, num_layers=2)
    assert load_config(tmp_path / "LargeDiT.json").to_json() == clean.to_json()


def test_sizes_by_name_take_overrides():
    config = load_config("DiT-B/4", {"num_classes": "10", "class_dropout_prob": 0})
    assert (config.width, config.num_layers, config.patch_size) == (768, 12, 4)
    assert (config.num_classes, config.has_null_label) == (10, False)
    assert load_config("largedit-3b").ffn_width == 8192
    assert load_config("largedit-7b").ffn_width == 11008
    assert load_config("largedit-7b", {"ffn_dim_multiplier": 1.3}).ffn_width == 14336
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.num_layers = 1


def test_our_own_json_keeps_the_architecture_under_any_name(tmp_path):
    for config in (*SIZES.values(), LargeDiTConfig(n_kv_heads=4, ffn_dim_multiplier=1.5)):
        assert parse(config.to_json(), "LargeDiT.json") == config
    written(tmp_path, "config.json", config.to_json())
    assert is_dit(tmp_path) and load_config(tmp_path) == config


def test_version_1_stays_readable():
    text = '{"format": "meshwright-dit", "version": 1, "architecture": "LargeDiT", "n_kv_heads": 2}'
    assert parse(text) == LargeDiTConfig(n_kv_heads=2)


def test_language_models_are_not_taken_for_a_dit(tmp_path):
    llama = written(tmp_path, "config.json", {"model_type": "llama"})
    assert not any(map(is_dit, (tmp_path, llama, "llama2-7b", "org/dit-like", "dit-org/llama")))
    assert all(
        map(is_dit, ("dit-xl/2", "DiT-XL/3", "largedit-3b", written(tmp_path, "a.json", {})))
    )


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("DiT.json", {"num_layer": 2}, 'no key "num_layer". The nearest is "num_layers"'),
        ("DiT.json", {"patch_size": 3}, "patch_size is 3, which does not divide sample_size"),
        ("DiT.json", {"qk_norm": False}, "qk_norm is a key of LargeDiT alone"),
        ("DiT.json", {"use_fused_rms_norm": True}, "use_fused_rms_norm is a key of LargeDiT"),
        ("DiT.json", {"num_layers": 2.5}, "num_layers is 2.5"),
        ("DiT.json", {"num_layers": True}, "num_layers is True"),
        ("DiT.json", {"patch_size": None}, "patch_size is None"),
        ("DiT.json", {"learn_sigma": 2}, "learn_sigma is 2"),
        ("DiT.json", {"class_dropout_prob": 1.5}, "class_dropout_prob is 1.5"),
        ("DiT.json", {"mlp_ratio": "nan"}, "mlp_ratio is 'nan'"),
        ("DiT.json", {"num_attention_heads": 1, "attention_head_dim": 6}, "multiple of 4"),
        ("DiT.json", '{"num_layers": 1, "num_layers": 2}', "num_layers is given as 1 and as 2"),
        ("DiT.json", '{"num_layers": 1,', "not valid JSON"),
        ("DiT.json", "[]", "no JSON object"),
        ("LargeDiT.json", {"n_kv_heads": 3}, "n_kv_heads is 3"),
        ("LargeDiT.json", {"attention_head_dim": 7}, "attention_head_dim is 7"),
        ("config.json", {"format": "meshwright-dit", "version": 2}, "version is 2"),
    ],
)
def test_a_bad_config_names_the_file_and_the_key(tmp_path, name, keys, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_config(written(tmp_path, name, keys))


def test_an_unknown_size_suggests_the_nearest():
    with pytest.raises(InputError, match='nearest size is "dit-xl/2"'):
        load_config("dit-xl2")


def test_reading_a_config_does_not_load_torch():
    code = "import sys, meshwright.models.dit.source; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
