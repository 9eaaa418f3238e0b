from tests.calibration.conftest import one_core  # noqa: F401  # it applies here too
