"""One device process on one core and under a memory cap. `run.py` starts it. For Linux.

python footprint.py learn STATE CODE FOLDER | predict STATE IMAGE | solve STATE IMAGE | idle STATE
"""

import contextlib
import os
import resource
import sys
import time
from itertools import islice, tee

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
resource.setrlimit(resource.RLIMIT_DATA, (384 * 2**20, 384 * 2**20))

from pathlib import Path  # noqa: E402

from fcil_edge import Device, LearnError  # noqa: E402


def peak_mebibytes():
    # `ru_maxrss` would count the parent's memory at the fork.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


action, state, *rest = sys.argv[1:]
with Device(state, rest[0] if action == "learn" else None) as device:
    if action == "learn":
        files, again = tee(islice(Path(rest[1]).glob("*/*"), 10_000))
        with contextlib.suppress(LearnError):  # CIFAR-100 has a few images in two classes.
            device.learn(files, (file.parent.name for file in again))
        device.sync(600)
        device.predict(next(Path(rest[1]).glob("*/*")))
        print(peak_mebibytes())
    elif action == "solve":
        device.predict(rest[0])
        print(peak_mebibytes())
    elif action == "predict":
        device.predict(rest[0])
        print(time.process_time())
    else:
        device.sync()
        before = device.traffic.total.total
        time.sleep(65)
        print((device.traffic.total.total - before) * 60 / 65)
