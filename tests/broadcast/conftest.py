import secrets

import pytest

from tests.broadcast.support import put, write


@pytest.fixture
def name():
    return f"test/{secrets.token_hex(8)} é"


@pytest.fixture(params=[put, write])
def publish(request):
    return request.param
