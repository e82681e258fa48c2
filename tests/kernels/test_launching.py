import os
import signal
import threading

import pytest
import torch

from gpuload_kernels.launching import launch_guard


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_may_launch_what_another_thread_was_launching():
    inside = threading.Event()
    forked = threading.Event()
    tensor = torch.empty(0)

    def hold():
        with launch_guard("held", tensor):
            inside.set()
            forked.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        signal.alarm(10)
        with launch_guard("held", tensor):
            os._exit(0)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
