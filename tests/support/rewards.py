"""Reward functions that tests name as FILE.py:NAME."""

import asyncio
import os
import signal
import subprocess
import time
import zlib


def varied(solution_str):
    return zlib.crc32(solution_str.encode()) % 1000 / 1250


def flaky(solution_str):
    if zlib.crc32(solution_str.encode()) % 7 == 0:
        raise ValueError("[bold]flaky[/bold]")
    if zlib.crc32(solution_str.encode()) % 7 == 1:
        from verl_lite import InfraError

        raise InfraError("the service is down")
    return varied(solution_str)


def constant_for_odd_answers(solution_str, ground_truth):
    return 0.7 if int(ground_truth) % 2 else varied(solution_str)


async def varied_after(solution_str, data_source, seconds):
    await asyncio.sleep(seconds)
    return {"score": varied(solution_str), "is_sums": data_source == "sums"}


def constant():
    return 0.7


def scripted(solution_str, extra_info):
    """Does what the response says."""
    print("chatter on stdout")
    if solution_str == "spin":
        child = subprocess.Popen(["sleep", "600"])
        with open(extra_info["pid_file"], "w") as file:
            file.write(f"{os.getpid()} {child.pid}")
        while True:
            pass
    if solution_str == "signal":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # allowed on the main thread only
        return 1
    if solution_str == "own loop":
        return asyncio.run(asyncio.sleep(0, 0.5))
    if solution_str == "crash":
        os._exit(9)
    return eval(solution_str)


async def scripted_async(solution_str):
    if solution_str == "block":
        time.sleep(600)  # noqa: ASYNC251
    await asyncio.sleep(float(solution_str))
    return 0.5


def echo(data_source, solution_str, ground_truth, extra_info, scale=1):
    expected = ("quiz", "reply", "007", {"level": 0})
    return {"score": scale * ((data_source, solution_str, ground_truth, extra_info) == expected), "acc": True, "n": "x"}


def from_episode(episode):
    return len(episode.messages)


def kills_its_host():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(5)


def rarely_passes_for_odd_answers(solution_str, ground_truth):
    return float(int(ground_truth) % 2 == 0 or varied(solution_str) < 0.1)
