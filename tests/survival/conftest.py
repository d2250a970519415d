import pytest

from tests.survival.jobs import write_inputs


@pytest.fixture(autouse=True)
def _inputs(_work_in_a_scratch_folder):
    write_inputs()
