import pytest

pytest.register_assert_rewrite("soak.calls", "soak.user")
