"""The CPU time of Flower's server in a round of SecAgg+, with no device dropping out.

Messages are handed over in memory, so Flower is charged for its protocol and no transport. It
needs only flwr, so it can run in an environment of its own:

    python flower_secagg.py DEVICES NUMBERS SHARES    prints the server's CPU ms a device
"""

import copy
import logging
import os
import sys
import time

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

import numpy as np
from flwr.app import ConfigRecord, Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore.task_identity import TaskIdentity

logging.getLogger("flwr").setLevel(logging.ERROR)
VALUE = 0.25


class Constant(NumPyClient):
    def fit(self, parameters, config):
        return [np.full_like(parameters[0], VALUE)], 1000, {}


def new_context(node):
    return Context(run_id=1, node_id=node, node_config={}, state=RecordDict(), run_config={})


class MemoryGrid:
    """Runs the devices in turn, and counts their time apart."""

    def __init__(self, nodes):
        self._app = ClientApp(lambda context: Constant().to_client(), mods=[secaggplus_mod])
        self._contexts = {node: new_context(node) for node in nodes}
        self.device_seconds = 0

    def send_and_receive(self, messages, timeout=None):
        started, replies = time.process_time(), []
        for message in messages:
            message = copy.deepcopy(message)
            replies.append(self._app(message, self._contexts[message.metadata.dst_node_id]))
        self.device_seconds += time.process_time() - started
        return replies


def main(devices, numbers, shares):
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    nodes = range(2, devices + 2)
    grid = MemoryGrid(nodes)
    context = LegacyContext(new_context(1), strategy=FedAvg(min_available_clients=devices))
    for node in nodes:
        context.client_manager.register(GridClientProxy(node, grid, 1))
    start = ndarrays_to_parameters([np.zeros(numbers, np.float32)])
    context.state[MAIN_PARAMS_RECORD] = parameters_to_arrayrecord(start, keep_input=True)
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    started = time.process_time()
    SecAggPlusWorkflow(shares, shares // 2 + 1)(grid, context)
    seconds = time.process_time() - started - grid.device_seconds
    (mean,) = context.state[MAIN_PARAMS_RECORD].to_numpy_ndarrays()
    assert np.allclose(mean, VALUE, atol=1e-3)
    print(1e3 * seconds / devices)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
