"""Peers for a row's process, which would be slow to import a whole test module."""

import os
import signal

from foveate._bench import peers


def exits(workload, inputs):
    os._exit(3)


def dies_in_backward(workload, inputs):
    def call():
        out = peers.PEERS["math"](workload, inputs)()
        out.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        return out

    return call


def fails_when_timed(workload, inputs):
    results = [peers.PEERS["math"](workload, inputs)()]
    return results.pop
