"""The models that the real servers load. The servers are in tests/support/model_servers.py."""

import pytest

from apufleet_checks.llm.models import Model, write


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    # About 8 MB a layer.
    for name, layers in (("large", 8), ("small", 1)):
        model = Model(name, "f16", layers, width=512, hidden=2048, heads=8, kv_heads=8)
        write(model, directory / f"{name}.gguf")
    return directory
