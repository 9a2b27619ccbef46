import pytest

from tests.providers.kernels import alone_in_a_group


@pytest.fixture
def one_rank_group():
    with alone_in_a_group():
        yield
