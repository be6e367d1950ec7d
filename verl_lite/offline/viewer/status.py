"""Whether a run is starting, live, finished, stopped, failed or killed."""

import time

from verl_lite.offline.viewer.records import Json
from verl_lite.storage.lock import last_heartbeat
from verl_lite.storage.outcome import read_outcome
from verl_lite.storage.run_folder import RunFolder

_SILENCE_S = 30.0  # A live run's heart beats every few seconds.


class RunStatus:
    """Watches the lock and the outcome of one run."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._beat: float | None = None
        self._alive_at = 0.0  # by this machine's clock

    def read(self, *, has_steps: bool) -> Json:
        """Return the `state`, with the `error` of a run that failed and the `last_save_s` of one that finished."""
        beat = last_heartbeat(self._folder)
        if beat is not None:
            is_alive = self._is_alive(beat)
            return {"state": "killed" if not is_alive else "live" if has_steps else "starting"}
        outcome = read_outcome(self._folder)
        if outcome is None:  # An earlier release did not record how it ended.
            return {"state": "ended" if has_steps else None}
        return {"state": outcome.ending, "error": outcome.error, "last_save_s": outcome.last_save_s}

    def _is_alive(self, beat: float) -> bool:
        """The run's clock may differ from ours, so it is trusted only until a second beat has been seen."""
        if beat != self._beat:
            self._alive_at = min(beat, time.time()) if self._beat is None else time.time()
            self._beat = beat
        return time.time() - self._alive_at < _SILENCE_S
