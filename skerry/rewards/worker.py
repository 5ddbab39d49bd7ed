"""A reward worker's main loop. Rewards run on its main thread, so they may use signals."""

import asyncio
import inspect
import socket
import sys
from contextlib import suppress

from skerry.errors import UserError
from skerry.rewards.calling import Reply, RewardFunction, with_scores
from skerry.rewards.channel import WorkerEnd


def _serve(driver: WorkerEnd) -> None:
    sys.path[:], references = driver.receive()
    try:
        functions = {reference: RewardFunction(reference) for reference in references}
    except UserError as error:
        driver.send(str(error))
        return
    driver.send({reference: function.signature for reference, function in functions.items()})
    loop = asyncio.new_event_loop()  # one for all calls, as a client that a reward keeps is bound to it
    while True:
        reference, keywords, count = driver.receive()
        reply = Reply()
        try:
            result = functions[reference].start(keywords, reply)
            result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
            reply = with_scores(reply, result, count)
        except (Exception, SystemExit) as error:
            reply = functions[reference].failure(error)
        driver.send(reply)


if __name__ == "__main__":
    with suppress(EOFError):
        _serve(WorkerEnd(socket.socket(fileno=int(sys.argv[1]))))
