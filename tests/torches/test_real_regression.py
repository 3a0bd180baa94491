"""The real `matmul` benchmark's figures, followed from a slowdown to its finding."""

from tests.integration import test_regression
from tests.support.planted import PlantedPython


def test_a_slower_kernel_is_found_with_real_torch(fleet, tmp_path):
    test_regression.follow_a_slowdown(fleet, tmp_path, PlantedPython)
