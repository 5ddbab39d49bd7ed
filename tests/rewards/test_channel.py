import asyncio
import socket

import pytest

from skerry.rewards.channel import DriverEnd, _frame


def test_a_receive_that_is_cancelled_in_the_middle_of_a_message_loses_nothing():
    async def scenario(ours, theirs):
        end, content = DriverEnd(ours), _frame("x" * 1000) + _frame("next")
        theirs.sendall(content[:500])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(end.receive(), 0.1)
        theirs.sendall(content[500:])
        return [await end.receive(), await end.receive()]

    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert asyncio.run(scenario(ours, theirs)) == ["x" * 1000, "next"]
