"""The subcommands that change what a device knows, and tell how far that has got."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from fcil_edge.cli import privacy_options
from fcil_edge.cli.inputs import existing_state, images_at, labelled_images, note
from fcil_edge.device import Device
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import progress as reporting
from fcil_edge.teaching.results import Changed, ChangeError, Learned, LearnError, LeftOut, Synced
from fcil_proto.commands.display import print_table, printable, track
from fcil_proto.errors import FcilError, InputError

_REASONS = {
    "removed": "removed by the operator",
    "dropped": "dropped by the operator",
    "disputed": "set aside, since the rest of the fleet disagrees",
    "harmful": "set aside, since they made the head worse",
    "no_room": "held, since the fleet has no room for the class",
    "pin": "not in the head, which the operator has pinned",
    "rollback": "not in the head, which the operator has rolled back",
    "untrained": "not in the head, since no device has trained on them yet",
    "extractor": "not in this device's head, since it cannot run the fleet's new extractor",
    "unfilled": "waiting for other devices to teach the class, to fill a batch",
    "helper": "waiting, since the aggregator cannot reach the helper",
    "refused": "refused by the helper. Ask its operator for a new code",
    "impossible": "set aside, since some device sent garbage into their batch",
    "withdrawn": "out of the head, since a piece of their batch was taken back",
    "full": "not in the head, since the fleet has no room for the class",
}


def _open(arguments: Namespace) -> Device:
    passed_on = (
        "extractor",
        "address",
        "name",
        "threads",
        "provider",
        "floor",
        *privacy_options.NAMES,
    )
    options: dict[str, Any] = {key: getattr(arguments, key) for key in passed_on}
    rounds = not arguments.no_rounds
    return Device(arguments.state, arguments.join, rounds=rounds, background=False, **options)


def learn(arguments: Namespace) -> None:
    found = labelled_images(arguments.folder)
    options = {"subject": arguments.subject, "private": arguments.private}
    with _open(arguments) as device:
        device.extractor(arguments.timeout)
        try:
            result = device.learn(track(found.paths, "Learning"), found.labels, **options)
        except LearnError as error:
            result = error.result
        for doubt in result.doubted:
            note(f"{found.paths[doubt.index]} looks like {doubt.looks_like!r}. Check its label.")
        summary = (
            f"Learned {result.learned} images; {result.duplicates} were known already, and "
            f"{len(result.failed)} could not be learned."
        )
        if result.similar:
            summary += f" {result.similar} are so like another that they share its view."
        _finish(arguments, device, result, summary)


def correct(arguments: Namespace) -> None:
    paths = images_at(arguments.paths)
    existing_state(arguments.state)
    with _open(arguments) as device:
        try:
            result = device.correct(paths, arguments.label, timeout=arguments.timeout)
        except ChangeError as error:
            result = error.result
        _finish(arguments, device, result, _describe_change("Corrected", result))


def unlearn(arguments: Namespace) -> None:
    if bool(arguments.paths) == (arguments.label is not None):
        raise InputError("Give either images to take back, or --class NAME.")
    paths = images_at(arguments.paths) if arguments.paths else []
    existing_state(arguments.state)
    with _open(arguments) as device:
        try:
            if paths:
                result = device.unlearn(paths, timeout=arguments.timeout)
            else:
                result = device.unlearn_class(arguments.label)
                if not result.changed:
                    note(f"This device has no images of {arguments.label!r}. See `progress`.")
        except ChangeError as error:
            result = error.result
        _finish(arguments, device, result, _describe_change("Unlearned", result))


def _describe_change(verb: str, result: Changed) -> str:
    sentences = [f"{verb} {result.changed} images."]
    if result.unchanged:
        sentences.append(f"{result.unchanged} needed no change.")
    if result.unknown:
        sentences.append(f"{result.unknown} had not been learned here.")
    if result.others_withdrawn:
        sentences.append(
            f"{result.others_withdrawn} others were in the same groups, and leave the fleet too."
        )
    if views := result.other_views_withdrawn:
        sentences.append(f"{views} other views were in the same batches, and leave it too.")
    return " ".join(sentences)


def _finish(arguments: Namespace, device: Device, result: Learned | Changed, summary: str) -> None:
    """Report a call's result, sync if that is wanted, and fail if any image did."""
    for failure in result.failed:
        note(failure)
    if not arguments.json:
        print(summary)
    try:
        if not arguments.offline:
            counts = device.sync(arguments.timeout)
            if not arguments.json:
                _print_counts(counts, arguments.floor)
    finally:
        if arguments.json:
            print(json.dumps(asdict(result) | asdict(device.counts)))
    if result.failed:
        verb = "learned" if isinstance(result, Learned) else "changed"
        raise FcilError(f"{len(result.failed)} images were not {verb}. Mend them and run it again.")


def sync(arguments: Namespace) -> None:
    with _open(arguments) as device:
        counts = device.sync(arguments.timeout)
    if arguments.json:
        print(json.dumps(asdict(counts)))
    else:
        _print_counts(counts, arguments.floor)


def _print_counts(counts: Synced, floor: int) -> None:
    line = f"The fleet has {counts.classes} classes and {counts.shared} images from here"
    if waiting := counts.held - sum(i.images for i in counts.left_out if i.reason == "no_room"):
        line += f"; {waiting} are held here until their class has {floor} new views"
    if counts.local:
        line += f"; {counts.local} stay on this device"
    print(f"{line}.")
    for item in counts.left_out:
        print(printable(f"{item.name}: {_describe_left_out(item)}"))


def _describe_left_out(item: LeftOut) -> str:
    detail = item.detail
    if detail and item.reason != "no_room":
        detail = f"They look like {detail!r}."
    return f"{item.images} images are {_REASONS.get(item.reason, item.reason)}. {detail}".strip()


def progress(arguments: Namespace) -> None:
    store = DeviceStore(existing_state(arguments.state), read_only=True)
    try:
        classes = reporting.progress(store, arguments.floor)
    finally:
        store.close()
    if arguments.json:
        print(json.dumps({name: asdict(about) for name, about in classes.items()}))
    elif not classes:
        print("Nothing has been taught on this device.")
    else:
        rows = [
            (name, about.images, about.views, about.shared_views, about.needed or "")
            for name, about in classes.items()
        ]
        print_table(["Class", "Images", "Views", "Shared views", "Views needed"], rows)
        for item in (item for about in classes.values() for item in about.left_out):
            print(printable(f"{item.name}: {_describe_left_out(item)}"))
