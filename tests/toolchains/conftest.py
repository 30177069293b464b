import glob
import os

import pytest

from toolchains import table
from toolchains.projects import INSTALLED

# Debian keeps PostgreSQL's server off PATH.
_FOLDERS = [str(INSTALLED / "bin"), os.environ["PATH"], *glob.glob("/usr/lib/postgresql/*/bin")]
os.environ["PATH"] = ":".join(_FOLDERS)

_WORDS = {"passed": "passes", "failed": "**fails**", "skipped": "not run"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.originalname == "test_project" and (report.when == "call" or not report.passed):
        case = item.callspec.params
        cells = {case["tier"]: _WORDS[report.outcome], **dict(item.user_properties)}
        table.record(case["name"], cells)
    return report
