import pytest


@pytest.fixture(params=["blocking", "async"])
def way(request):
    """How a program is to run its commands. It passes this to ``tools.entry_point``."""
    return request.param
