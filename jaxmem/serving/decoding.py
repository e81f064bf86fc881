"""One thread decodes all users' requests as one batch, which they join and leave between steps."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass

from jaxmem.models.decoder import Decoder
from jaxmem.sampling.stream import DecodeBatch, DecodeRequest, DecodeRow


@dataclass(eq=False)
class Job:
    """`update` is called on the decoding thread after each token, or with what went wrong."""

    request: DecodeRequest
    update: Callable[[DecodeRow | Exception], None]
    cancelled: bool = False


class DecodeThread:
    def __init__(self, model: Decoder, size: int) -> None:
        self._model, self._size = model, size
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="decoder", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._waiting.put(job)

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()

    def _run(self) -> None:
        batch, jobs = DecodeBatch(self._model), dict[DecodeRow, Job]()
        while True:
            job = None
            try:
                while not jobs or (len(jobs) < self._size and not self._waiting.empty()):
                    if (job := self._waiting.get()) is None:
                        return
                    if not job.cancelled:
                        job.update(row := batch.add(job.request))
                        jobs |= {} if row.finish else {row: job}
                job = None
                for row in batch.step():
                    jobs[row].update(row)
                    row.finish = row.finish or ("stop" if jobs[row].cancelled else "")
                if not (jobs := {row: jobs[row] for row in batch.rows}):
                    batch.step()  # which frees the caches
            except Exception as error:  # the requests fail, and the server goes on
                for failed in filter(None, [job, *jobs.values()]):
                    failed.update(error)
                batch, jobs = DecodeBatch(self._model), {}
