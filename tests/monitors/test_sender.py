import threading
import time

from skerry.monitors import sender
from skerry.monitors.sender import Dropped, Sender


def test_jobs_keep_their_order_through_a_failure_and_a_refusal(caplog):
    done, failed, address = [], threading.Event(), "http://user:hunter2@tracker"

    def flaky():
        if not failed.is_set():
            failed.set()
            raise ConnectionError(f"{address} is down")
        done.append("flaky")

    def refused():
        raise Dropped from ValueError("too large")

    sending = Sender("Tracker", address)
    for job in (flaky, refused, refused, lambda: done.append("last")):
        sending.put(job)
    sending.start()
    failed.wait()
    sending.close()
    assert done == ["flaky", "last"]
    assert caplog.messages == [
        "Tracker at http://tracker failed (ConnectionError: http://tracker is down). Training goes on.",
        "Tracker at http://tracker did not take some of this run (ValueError: too large). Training goes on.",
    ]


def test_a_slow_server_with_a_long_backlog_is_given_up_though_it_makes_progress(monkeypatch, caplog):
    monkeypatch.setattr(sender, "_CLOSE_SECONDS", 0.1)
    done, sending = [], Sender("Slow", None)
    sending.start()
    for _ in range(1000):
        sending.put(lambda: done.append(time.sleep(0.05)))
    sending.close()
    for thread in threading.enumerate():
        if thread.name == "skerry-Slow":
            thread.join()
    assert len(done) < 1000
    assert caplog.messages == ["Slow lacks some of this run. The same command again sends it."]
