import pytest
from plugin_helpers import Suite


@pytest.fixture
def suite(tmp_path, capsys):
    return Suite(tmp_path, capsys)
