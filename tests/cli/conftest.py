import pytest
from models.folders import write_tokenizer, write_weights

pytest.register_assert_rewrite("cli.harness")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A small Llama with weights and a tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    write_weights(folder)
    write_tokenizer(folder)
    return folder
