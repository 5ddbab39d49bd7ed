"""Finding a job again after the process that started it was killed."""

from collections.abc import Callable

from skerry.jobs.job import Job


def taking_over(ask: Callable[[int], Job], last: int | None) -> Callable[[int], Job]:
    """A supervisor's `start`, which first looks whether the job numbered `last` is still running.

    `ask` stores a number, and gives the same job whenever it is asked for that number.
    """

    def start(launch: int) -> Job:
        if launch == 0 and last is not None and not (job := ask(last)).state().has_ended:
            return job
        return ask(launch if last is None else last + 1 + launch)

    return start
