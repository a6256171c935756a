"""How well `watch` follows real clips, and what it costs.

    python benchmarks/watching.py people objects cpu memory --data DIR --cache DIR

real_data.py says what the data folder holds. The rules were set with --tuning, which plays the
fixed camera's clip backwards, so that other frames are taught and people come in another way.
"""

import contextlib
import itertools
import statistics
import tempfile
import time

import numpy as np
import psutil
from PIL import Image
from real import compare_extractors
from real_data import HAND_HELD, IN_VIEW, PEOPLE_CLIP, STANDING_STILL, decoded

from fcil_edge import Device, Extractor
from fcil_edge.inference.openvino_runtime import import_openvino
from fcil_edge.inference.runtime import import_onnxruntime
from fcil_proto.extractor import INPUT

FPS, TAUGHT_FRAMES, PROMPT_SECONDS, REPEATS = 10, 20, 1.5, 3


class FixedCamera:
    """The clip, decoded beforehand, and when each of its six people is there, in frames."""

    def __init__(self, data):
        self.frames = list(decoded(data.folder / PEOPLE_CLIP))
        self.in_view, self.still = np.array(IN_VIEW), np.array(STANDING_STILL)
        if data.is_tuning:
            self.frames.reverse()
            last = len(self.frames) - 1
            self.in_view, self.still = (
                last - own[::-1, ::-1] for own in (self.in_view, self.still)
            )

    def lessons(self, known):
        starts = {"empty": 0} | {str(person): self.still[person, 0] for person in known}
        return {name: self.frames[start:][:TAUGHT_FRAMES] for name, start in starts.items()}


@contextlib.contextmanager
def taught(data, lessons, provider="cpu"):
    extractor = Extractor(data.file, provider=provider)
    with tempfile.TemporaryDirectory() as state, Device(state, extractor=extractor) as device:
        for name, frames in lessons.items():
            device.learn(frames, name, subject=name)
        yield device


def people(data):
    """The empty room and four of six people are taught from 2 s each, in each of six turns."""
    clip, counts, delays, wrong = FixedCamera(data), [], {True: [], False: []}, []
    for turn in range(6):
        known = [(turn + step) % 6 for step in range(4)]
        with taught(data, clip.lessons(known)) as device:
            events = [
                (e.time * FPS, None if e.unknown else e.label) for e in device.watch(clip.frames)
            ]
        counts.append(len(events))
        for person, ((first, last), (start, end)) in enumerate(
            zip(clip.in_view, clip.still, strict=True)
        ):
            right = str(person) if person in known else None
            during = [(frame, name) for frame, name in events if first <= frame <= last]
            frame = next((frame for frame, name in during if name == right), np.inf)
            delays[person in known].append((frame - start) / FPS)
            # One who has stopped standing still leaves the centre square before the frame.
            said = [name for frame, name in during if name != "empty" or frame <= end]
            wrong += [person in known for name in said if name not in (right, None)]
    return {
        "events, mean": np.mean(counts),
        "events, most": max(counts),
        "of 24 known visits, named in time": sum(np.less_equal(delays[True], PROMPT_SECONDS)),
        "seconds from standing still to the name, most": max(delays[True]),
        "of 12 strangers, unknown in time": sum(np.less_equal(delays[False], PROMPT_SECONDS)),
        "wrong names for known people": sum(wrong),
        "wrong names for strangers": len(wrong) - sum(wrong),
    }


def objects(data):
    """Six hand-held clips: each one's first half is taught, and the second halves are watched."""
    lessons, stream, spans = {}, [], {}
    for name in HAND_HELD:
        frames = list(decoded(data.folder / f"co-tracker/gradio_demo/videos/{name}.mp4"))
        lessons[name], later = frames[: len(frames) // 2], frames[len(frames) // 2 :]
        spans[name] = len(stream), len(stream) + len(later)
        stream += later
    with taught(data, lessons) as device:
        events = list(device.watch(stream, FPS))
    named = [
        (e.label, spans[e.label][0] <= e.time * FPS < spans[e.label][1])
        for e in events
        if not e.unknown
    ]
    return {
        "events": len(events),
        "of 6 objects, named": len({name for name, is_right in named if is_right}),
        "wrong names": sum(not is_right for _, is_right in named),
    }


def plain_loops(file):
    """By runtime: what an app would write, with no head, for one frame at a time."""
    size, runtime, core = Extractor(file).info.size, import_onnxruntime(), import_openvino().Core()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(file, options, ["CPUExecutionProvider"])
    graph = core.read_model(file)
    graph.reshape([1, size, size, 3])
    settings = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    request = core.compile_model(graph, "CPU", settings).create_infer_request()

    def loop(infer):
        def run(frames):
            for frame in frames:
                margin = (frame.shape[1] - len(frame)) // 2
                square = Image.fromarray(frame[:, margin : margin + len(frame)])
                infer(np.asarray(square.resize((size, size), Image.Resampling.BICUBIC))[None])

        return run

    return {
        "onnxruntime": loop(lambda x: session.run(None, {INPUT: x})),
        "OpenVINO": loop(request.infer),
    }


def cpu(data):
    """Of the process, on decoded frames: the median of three runs of each, taken in turn."""
    clip, plain = FixedCamera(data), plain_loops(data.file)
    with (
        taught(data, clip.lessons(range(4))) as usual,
        taught(data, clip.lessons(range(4)), "openvino") as other,
    ):
        watches = {
            "watch": lambda frames: list(usual.watch(frames)),
            "watch with OpenVINO": lambda frames: list(other.watch(frames)),
        }
        seconds = {name: [] for name in plain | watches}
        for name, run in REPEATS * list((plain | watches).items()):
            started = time.process_time()
            run(clip.frames)
            seconds[name].append(time.process_time() - started)
    medians = {name: statistics.median(own) for name, own in seconds.items()}
    fastest = min(medians[name] for name in plain)
    return {f"{name}, seconds": own for name, own in medians.items()} | {
        f"{name}, % of the fastest plain loop": 100 * medians[name] / fastest for name in watches
    }


def memory(data):
    """A million frames, at 100 a second: the clip over and over."""
    clip, used = FixedCamera(data), {}

    def frames():
        for number, frame in enumerate(itertools.islice(itertools.cycle(clip.frames), 10**6 + 1)):
            if number in (10**5, 10**6):
                used[number] = psutil.Process().memory_info().rss
            yield frame

    with taught(data, clip.lessons(range(4))) as device:
        events = sum(1 for _ in device.watch(frames(), 100))
    return {"events": events, "KiB more after the first tenth": (used[10**6] - used[10**5]) / 1024}


if __name__ == "__main__":
    compare_extractors(__doc__, people, objects, cpu, memory)
