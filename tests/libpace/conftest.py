import pytest

import libraries
from abi import Caller


@pytest.fixture
def c(backend):
    return Caller(backend)


@pytest.fixture
def gpu():
    return Caller(libraries.get("cupy"))


@pytest.fixture
def host():
    return Caller(libraries.get("numpy"))
