"""The files of text that a config names. This module does not load torch."""

import warnings

from meshwright.data.text.documents import TextFiles
from meshwright.data.text.folders import find_files
from meshwright.data.text.version_1 import Version1Files
from meshwright.errors import MeshwrightWarning
from meshwright.train.config.run_config import RunConfig


def text_files(config: RunConfig) -> TextFiles:
    assert config.data is not None
    if config.text_version > 1:
        files = find_files(config.data, any_name=config.data_format is not None)
        return TextFiles(files, config.text_key, config.data_format)
    warnings.warn(
        "this run began under version 1 of the run folder, so it keeps the tokens that it had: "
        "with no blank lines, and with all but JSON Lines read as plain text.",
        MeshwrightWarning,
        stacklevel=1,
    )
    return Version1Files.at(config.data, config.text_key)
