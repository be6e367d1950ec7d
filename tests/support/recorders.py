"""Stand-ins for the workers that need a GPU. They import little, since dozens are started."""

import os

import ray


class Locator:
    def locate(self):
        return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]


def recorder(name, journal):
    """A class that has the methods of every GPU worker, and appends each call to the file `journal`."""

    def note(*words):
        with open(journal, "a") as file:
            print(name, *words, file=file)

    def noting(method, result=None):
        async def call(self, *arguments):
            note(method)
            return result

        return call

    class Recorder:
        start, offload, onload, pause = map(noting, ("start", "offload", "onload", "pause"))
        add, boot, send_weights = noting("add"), noting("boot"), noting("send_weights", set())
        update, score = noting("update", {}), noting("score", [(None, 0.0)] * 2)

        async def prepare(self, *arguments):
            pass

        async def open_rendezvous(self):
            return "127.0.0.1", 0

        async def connect(self, receivers):
            note("connect", receivers.transport)

        async def resume(self, version, probe):
            note("resume", version)

        async def control(self, *arguments):
            if arguments != ("kv_tokens",):
                note(*arguments)

    Recorder.__name__ = Recorder.__qualname__ = name  # Ray tells actor classes apart by name
    return Recorder
