"""ZeroMQ hands over a message of any number of frames, and no other message until that one has been read."""

import asyncio

import msgpack
import zmq

from chairlift.actors.frontend.public_socket import PublicSocket
from chairlift.engine.requests.entry import Outbox

FRAMES = 200_000


async def test_a_message_of_very_many_frames_closes_its_connection_and_is_discarded_in_turns(tmp_path, monkeypatch):
    frames_by_turn = [0]
    next_frame = PublicSocket._next_frame

    def counted(self):
        frames_by_turn[-1] += 1
        return next_frame(self)

    monkeypatch.setattr(PublicSocket, "_next_frame", counted)
    commands = asyncio.Queue()
    endpoint = f"ipc://{tmp_path}/public"
    server = PublicSocket(
        Outbox(),
        endpoint,
        keys=None,
        on_command=lambda caller, command: commands.put_nowait(command.id),
        on_drained=lambda: frames_by_turn.append(0),
        on_abandoned=lambda caller, error: None,
    )
    context = zmq.Context()
    noisy, healthy = context.socket(zmq.DEALER), context.socket(zmq.DEALER)
    disconnects = noisy.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    try:
        noisy.connect(endpoint)
        healthy.connect(endpoint)
        noisy.send_multipart([b""] * (FRAMES - 1) + [msgpack.packb({"type": "check", "id": "hidden"})])
        assert await asyncio.to_thread(disconnects.poll, 30_000)
        healthy.send(msgpack.packb({"type": "check", "id": "healthy"}))
        assert await asyncio.wait_for(commands.get(), 30) == "healthy"
        assert sum(frames_by_turn) > FRAMES
        assert max(frames_by_turn) < FRAMES / 4
    finally:
        noisy.disable_monitor()
        context.destroy(linger=0)
        server.close()
