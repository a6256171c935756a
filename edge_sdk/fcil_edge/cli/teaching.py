"""The subcommands that change what a device knows, and sync it."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from fcil_edge.cli import privacy_options
from fcil_edge.cli.inputs import existing_state, images_at, labelled_images, note
from fcil_edge.cli.listing import print_learn_again, print_left_out
from fcil_edge.device import Device
from fcil_edge.teaching.results import Changed, ChangeError, Learned, LearnError, SharingSet
from fcil_proto.commands.display import printable, track
from fcil_proto.errors import FcilError, InputError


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
    if arguments.label is None:
        found = labelled_images(arguments.folder)
        paths, labels = found.paths, found.labels
    else:
        paths = images_at([arguments.folder])
        labels = [arguments.label] * len(paths)
    options = {key: getattr(arguments, key) for key in ("subject", "private", "addition", "region")}
    with _open(arguments) as device:
        device.extractor(arguments.timeout)
        try:
            result = device.learn(track(paths, "Learning"), labels, **options)
        except LearnError as error:
            result = error.result
        for doubt in result.doubted:
            note(f"{paths[doubt.index]} looks like {doubt.looks_like!r}. Check its label.")
        summary = (
            f"Learned {result.learned} images; {result.duplicates} were known already, and "
            f"{len(result.failed)} could not be learned."
        )
        if result.similar:
            summary += f" {result.similar} are so like another that they share its view."
        if result.addition:
            summary += f" This is addition {result.addition}."
        _finish(arguments, device, result, summary)


def correct(arguments: Namespace) -> None:
    paths = images_at(arguments.paths)
    existing_state(arguments.state)
    with _open(arguments) as device:
        try:
            result = device.correct(
                paths, arguments.label, region=arguments.region, timeout=arguments.timeout
            )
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
                result = device.unlearn(paths, region=arguments.region, timeout=arguments.timeout)
            else:
                result = device.unlearn_class(arguments.label)
                if not result.changed:
                    note(f"This device has no images of {arguments.label!r}. See `progress`.")
        except ChangeError as error:
            result = error.result
        _finish(arguments, device, result, _describe_change("Unlearned", result))


def set_sharing(arguments: Namespace) -> None:
    with _open(arguments) as device:
        result = device.set_sharing(arguments.label, arguments.sharing)
        summary = f"{arguments.label!r} is {result.sharing}."
        if result.made_private:
            summary += f" {result.made_private} images that were held now stay here for good."
        if result.shared and result.sharing == "private":
            summary += f" The fleet keeps the {result.shared} that it has until you unlearn them."
        _finish(arguments, device, result, summary)


def rename_class(arguments: Namespace) -> None:
    existing_state(arguments.state)
    with _open(arguments) as device:
        result = device.rename_class(arguments.label, arguments.new_label)
        _finish(arguments, device, result, _describe_change("Relabelled", result))


def undo(arguments: Namespace) -> None:
    existing_state(arguments.state)
    with _open(arguments) as device:
        result = device.undo(arguments.addition)
        _finish(arguments, device, result, _describe_change("Unlearned", result))


def relabel(arguments: Namespace) -> None:
    existing_state(arguments.state)
    with _open(arguments) as device:
        result = device.relabel(arguments.addition, arguments.label)
        _finish(arguments, device, result, _describe_change("Relabelled", result))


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


def _finish(
    arguments: Namespace, device: Device, result: Learned | Changed | SharingSet, summary: str
) -> None:
    """Report a call's result, sync if that is wanted, and fail if any image did."""
    failed = [] if isinstance(result, SharingSet) else result.failed
    for failure in failed:
        note(failure)
    if not arguments.json:
        print(printable(summary))
    try:
        # Someone who learns with no fleet may have forgotten the join code, and `sync` says so.
        if not arguments.offline and (device.has_fleet or isinstance(result, Learned)):
            device.sync(arguments.timeout)
            if not arguments.json:
                _print_counts(device)
    finally:
        if arguments.json:
            print(json.dumps(asdict(device.counts) | asdict(result)))
    if failed:
        verb = "learned" if isinstance(result, Learned) else "changed"
        raise FcilError(f"{len(failed)} images were not {verb}. Mend them and run it again.")


def calibrate(arguments: Namespace) -> None:
    paths = images_at(arguments.paths)
    options = {key: getattr(arguments, key) for key in ("extractor", "threads", "provider")}
    with Device(existing_state(arguments.state), background=False, **options) as device:
        result = device.calibrate(
            track(paths, "Calibrating"), arguments.rate, region=arguments.region
        )
    if arguments.json:
        print(json.dumps(asdict(result)))
    else:
        before, now = result.unknown_before, result.unknown
        print(f"Of {result.images} images, {before} were unknown, and {now} are now.")


def sync(arguments: Namespace) -> None:
    with _open(arguments) as device:
        counts = device.sync(arguments.timeout)
        if arguments.json:
            print(json.dumps(asdict(counts)))
        else:
            _print_counts(device)


def leave(arguments: Namespace) -> None:
    existing_state(arguments.state)
    with _open(arguments) as device:
        left = device.leave(arguments.withdraw, timeout=arguments.timeout)
    if arguments.json:
        print(json.dumps(asdict(left)))
        return
    what = f"has given up {left.withdrawn}" if arguments.withdraw else f"keeps {left.shared}"
    print(f"The device has left its fleet, which {what} images from here.")
    for item in left.withdrawing:
        print(
            printable(
                f"{item.name}: the fleet could not be reached, so it also keeps {item.images} "
                "images that were taken back. Its operator can `drop` or `forget` them."
            )
        )


def _print_counts(device: Device) -> None:
    counts, floor = device.counts, device.floor
    line = f"The fleet has {counts.classes} classes and {counts.shared} images from here"
    if waiting := counts.held - sum(i.images for i in counts.left_out if i.reason == "no_room"):
        line += f"; {waiting} are held here until their class has {floor} new views"
    if counts.local:
        line += f"; {counts.local} stay on this device"
    print(f"{line}.")
    print_left_out(counts.left_out)
    print_learn_again(device.progress())
