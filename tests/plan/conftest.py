from tests.snapshots.conftest import quick_jobs  # noqa: F401
