"""Uploads a rank's files in the background. The flusher can't, since a store that is down blocks for long."""

import threading
import time

from probe.storage.remote.uploader import Uploader
from probe.utils.logs import get_logger

logger = get_logger(__name__)

# At the end, the upload gets this long to make any progress.
PATIENCE_S = 30.0


class UploadThread:
    """Copies what is new in the local folder `spool` to `target`, every `interval_s` seconds."""

    def __init__(self, uploader: Uploader, interval_s: float, target: str, spool: str) -> None:
        self._uploader = uploader
        self._interval_s = interval_s
        self._target = target
        self._spool = spool
        self._error: OSError | None = None
        self._has_warned = False
        self._progress_at_s = 0.0
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="probe-uploader", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> bool:
        """Upload the rest. Returns whether all has arrived."""
        self._note_progress()
        self._finishing.set()
        while self._thread.is_alive() and time.monotonic() < self._progress_at_s + PATIENCE_S:
            self._thread.join(0.1)
        if self._thread.is_alive() or self._error is not None:
            logger.warning(f"some records have not reached {self._target}. Copy what {self._spool} holds into it")
            return False
        return True

    def _run(self) -> None:
        self._upload()
        while not self._finishing.wait(self._interval_s):
            self._upload()
        self._upload()

    def _upload(self) -> None:
        try:
            self._uploader.upload(self._note_progress)
        except OSError as error:
            self._error = error
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    f"can't write to {self._target} ({error}). The job goes on, and its records wait in {self._spool}"
                )
        else:
            self._error = None

    def _note_progress(self) -> None:
        self._progress_at_s = time.monotonic()
