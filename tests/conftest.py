import os

import pytest

# Every machine then makes the same choices.
os.environ["REWRITE_CALIBRATE"] = "0"


@pytest.fixture(autouse=True, scope="session")
def empty_cache(tmp_path_factory):
    os.environ["REWRITE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
