"""The failures that end a command with one message instead of a traceback."""


class UserError(Exception):
    """Something that the user can mend. The message names the cause; it is never retried."""


class Refused(UserError):
    """A model would not take a request. The status is HTTP's."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Damaged(UserError):
    """A stored file is not what was written."""


class Interrupted(Exception):
    """A step was abandoned on request, before it changed any weight."""


class OutOfStep(Exception):
    """One rank has failed where the others wait for it, so all have to end. Its cause says why."""


class TrainerLost(UserError):
    """The trainer's service died or fell silent. The run can go on from its last checkpoint."""


def describe(error: BaseException) -> str:
    """An exception as one short line, for quoting inside a message."""
    text = " ".join(str(error).split())[:500]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for its own allocator on a GPU, and only wordings for the rest."""
    wordings = ("allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and (
        type(error).__name__ == "OutOfMemoryError" or any(words in str(error) for words in wordings)
    )
