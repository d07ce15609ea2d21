import functools

import pytest

from tests.recipes.export import published


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """Gives the folder of one of `published.MODELS`."""
    return functools.cache(lambda name: published.save(name, tmp_path_factory.mktemp("base")))
