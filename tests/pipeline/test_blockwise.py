import threading

import pytest

from voxmill.pipeline.blockwise import in_threads


def test_the_first_block_fails_alone_in_the_callers_thread():
    """It claims the GPU, which a second thread would wait for without end."""
    seen = []
    with pytest.raises(ZeroDivisionError):
        in_threads(lambda block: seen.append(threading.current_thread()) or 1 / block, range(9), 3)
    assert seen == [threading.current_thread()]
