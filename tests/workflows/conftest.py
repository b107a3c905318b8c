import json

import pytest


@pytest.fixture
def saved(tmp_path):
    def save(workflow):
        (tmp_path / "w.json").write_text(json.dumps(workflow))
        return tmp_path / "w.json"

    return save
