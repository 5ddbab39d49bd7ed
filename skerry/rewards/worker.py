"""A reward worker's main loop. Rewards run on its main thread, so they may use signals."""

import asyncio
import inspect
import pickle
import socket
import sys
from typing import Any

from skerry.errors import UserError
from skerry.rewards.calling import Reply, RewardFunction, with_scores

HEADER_BYTES = 8


def frame(message: Any) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def _serve(connection: socket.socket) -> None:
    stream = connection.makefile("rb")

    def receive() -> Any:
        if not (header := stream.read(HEADER_BYTES)):
            sys.exit()
        return pickle.loads(stream.read(int.from_bytes(header)))

    sys.path[:], references = receive()
    try:
        functions = {reference: RewardFunction(reference) for reference in references}
    except UserError as error:
        connection.sendall(frame(str(error)))
        return
    connection.sendall(frame({reference: function.signature for reference, function in functions.items()}))
    loop = asyncio.new_event_loop()  # one for all calls, as a client that a reward keeps is bound to it
    while True:
        reference, keywords, count = receive()
        reply = Reply()
        try:
            result = functions[reference].start(keywords, reply)
            result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
            reply = with_scores(reply, result, count)
        except (Exception, SystemExit) as error:
            reply = functions[reference].failure(error)
        connection.sendall(frame(reply))


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
