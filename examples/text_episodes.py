"""Text episodes against a server, with one coroutine for each. Each environment has a thread and a connection.

The server thinks of a number for each game, and takes a while over every answer. The script starts it itself.
"""

import asyncio
import random
import socket
import socketserver
import string
import threading
import time
from typing import Any

import gymnasium
from gymnasium.spaces import Text

from spacecodec.aio import AwaitableEnv, AwaitableEnvs
from spacecodec.vector import AsyncVectorEnv

NUM_ENVS, EPISODES, HIGHEST = 16, 48, 1000


class Host(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        secret = 0
        for line in self.rfile:
            command, number = line.split()
            time.sleep(random.uniform(0.002, 0.02))
            if command == b"new":
                secret, answer = random.Random(int(number)).randint(1, HIGHEST), "guess"
            else:
                answer = "higher" if int(number) < secret else "lower" if int(number) > secret else "right"
            self.wfile.write(f"{answer}\n".encode())


class Server(socketserver.ThreadingTCPServer):
    request_queue_size = NUM_ENVS


class Guessing(gymnasium.Env[str, str]):
    observation_space, action_space = Text(8), Text(4, charset=string.digits)

    def __init__(self, address: Any) -> None:
        self.connection = socket.create_connection(address)
        self.answers = self.connection.makefile()

    def ask(self, line: str) -> str:
        self.connection.sendall(f"{line}\n".encode())
        return self.answers.readline().strip()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        return self.ask(f"new {self.np_random.integers(2**31)}"), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        answer = self.ask(f"try {action}")
        return answer, -1.0, answer == "right", False, {}

    def close(self) -> None:
        self.answers.close()
        self.connection.close()


async def play(idle: asyncio.Queue[AwaitableEnv], seed: int) -> int:
    """One episode, in whichever environment is free. Returns its length."""
    env = await idle.get()
    await env.reset(seed=seed)
    low, high, length, is_over = 1, HIGHEST, 0, False
    while not is_over:
        guess = (low + high) // 2  # here a real agent would await its model
        answer, _, is_over, _, _ = await env.step(str(guess))
        low, high = (guess + 1, high) if answer == "higher" else (low, guess - 1)
        length += 1
    idle.put_nowait(env)
    return length


async def main(envs: AsyncVectorEnv) -> list[int]:
    async with AwaitableEnvs(envs) as pool:
        idle = asyncio.Queue[AwaitableEnv]()
        for env in pool:
            idle.put_nowait(env)
        return await asyncio.gather(*(play(idle, seed) for seed in range(EPISODES)))


if __name__ == "__main__":
    with Server(("127.0.0.1", 0), Host) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env_fns = [lambda: Guessing(server.server_address)] * NUM_ENVS
        lengths = asyncio.run(main(AsyncVectorEnv(env_fns, threads=True, autoreset_mode="Disabled")))
        server.shutdown()
    assert min(lengths) < max(lengths) <= 10  # as bisection promises
    print("guesses in each episode:", *lengths)
