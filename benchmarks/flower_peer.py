"""Flower's legacy gRPC API averaging a 100 x 512 float32 head, on loopback and with no TLS.

It needs only flwr, so it can run in an environment of its own:

    python flower_peer.py DEVICES ROUNDS    prints the server's CPU ms a device a round, and its MiB
"""

import logging
import os
import resource
import socket
import subprocess
import sys
import threading
import time

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

logging.getLogger("flwr").setLevel(logging.ERROR)


class Echo(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + np.float32(1e-3), parameters[1]], 1, {}


def devices(count, address):
    options = {"server_address": address, "client": Echo().to_client(), "insecure": True}
    for _ in range(count):
        threading.Thread(target=start_client, kwargs=options).start()


def server(count, rounds):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    clock, children = [], []

    def after_round(number, *_):
        clock.append(time.process_time())
        if number == 0:  # The server is listening by now.
            children.append(subprocess.Popen([sys.executable, __file__, str(count), address]))

    head = [np.zeros((100, 512), np.float32), np.zeros(100, np.float32)]
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=count,
        min_available_clients=count,
        evaluate_fn=after_round,
        initial_parameters=ndarrays_to_parameters(head),
    )
    # The first round, in which devices connect, is not counted.
    start_server(server_address=address, config=ServerConfig(rounds + 1), strategy=strategy)
    children[0].wait()
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(1e3 * (clock[-1] - clock[1]) / rounds / count, memory)


if __name__ == "__main__":
    if ":" in sys.argv[2]:
        devices(int(sys.argv[1]), sys.argv[2])
    else:
        server(int(sys.argv[1]), int(sys.argv[2]))
