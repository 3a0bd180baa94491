import pytest

from tests.support.gguf import write_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    write_model(directory / "large.gguf", layers=8)
    write_model(directory / "small.gguf", layers=1)
    return directory
