import pytest

from keras_ese.common.concurrency import get_thread_limit


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("4,2", 4), ("", 7), ("0", 7), ("x", 7)])
def test_thread_limit_prefers_valid_variable_to_affinity(monkeypatch, value, expected):
    monkeypatch.setattr("os.process_cpu_count", lambda: 7)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert get_thread_limit() == expected
