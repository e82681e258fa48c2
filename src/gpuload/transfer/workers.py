"""The worker threads. `concurrent.futures` can lose track of a thread that Ctrl-C interrupts as it starts."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from gpuload.quant.threads import run_alone

Outcomes = SimpleQueue[BaseException | None]


class Workers:
    def __init__(self, most: int) -> None:
        self.most, self.stopping = most, False
        self.threads: list[threading.Thread] = []
        self.jobs: SimpleQueue[tuple[Callable[[], None], Outcomes] | None] = SimpleQueue()

    def submit(self, job: Callable[[], None], outcomes: Outcomes) -> None:
        """Run the job, and put None or its exception in `outcomes`."""
        if len(self.threads) < self.most:
            # A daemon, so that a stream that was never closed does not hold up the interpreter's exit.
            self.threads.append(threading.Thread(target=self._serve, name="gpuload", daemon=True))
            self.threads[-1].start()
        self.jobs.put((job, outcomes))

    def stop(self) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        self.stopping = True
        for _ in self.threads:
            self.jobs.put(None)
        for thread in self.threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def _serve(self) -> None:
        run_alone()
        while entry := self.jobs.get():
            outcomes, outcome = entry[1], None
            try:
                if not self.stopping:
                    entry[0]()
            except BaseException as error:
                outcome = error
            del entry  # and with it the destinations, before anyone hears that they are done with
            outcomes.put(outcome)
            del outcomes, outcome
