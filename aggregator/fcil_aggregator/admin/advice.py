"""What is wrong with a fleet, and what to type to mend it. The command and the page share it."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from fcil_aggregator.admin.portions import Portion
from fcil_aggregator.admin.status import FleetStatus
from fcil_aggregator.pooling.contact import HelperState

_MOST_SUSPECTS = 5
_PAIR_AGAIN = (
    "get a code from `aggregator helper pair`, stop this aggregator, and serve with it as --helper."
)
_HELPER_PROBLEMS: dict[str, str] = {
    HelperState.UNREACHABLE: (
        f"The helper cannot be reached. Have it started, or if it has moved, {_PAIR_AGAIN}"
    ),
    HelperState.UNPAIRED: f"The helper refuses the pairing code. To mend that, {_PAIR_AGAIN}",
    HelperState.UNAPPROVED: "The helper's operator has yet to approve the fleet's terms.",
    HelperState.FAILING: "The helper answers wrongly. Its log may say why.",
}


class Remedy(msgspec.Struct):
    """Something that the operator can do about a problem. `command` is quoted for a POSIX shell."""

    when: str
    command: str


class Problem(msgspec.Struct):
    """Something that is wrong with a fleet.

    In `parts`, every second item is a user's own text: a name, or a device's message.
    """

    parts: list[str]
    remedies: list[Remedy]

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Advice:
    def __init__(self, state: Path) -> None:
        self.state = str(state)

    def command(self, *words: str, names: tuple[str, ...] = ()) -> str:
        """Return an `aggregator` command line for this fleet.

        `names` are positional, so one that begins with a dash needs `--` before it.
        """
        guard = ["--"] if any(name.startswith("-") for name in names) else []
        return shlex.join(["aggregator", *words, "--state", self.state, *guard, *names])

    def problems(self, status: FleetStatus) -> list[Problem]:
        """Return the fleet's problems, the most pressing first."""
        merged = {(item.class_name, item.into) for item in status.suggested_merges}
        return [
            *self._with_the_head(status),
            *(
                Problem(
                    ["“", item.class_name, "” and “", item.into, "” seem to be one thing."],
                    [
                        Remedy(
                            "If so",
                            self.command("class", "merge", names=(item.class_name, item.into)),
                        )
                    ],
                )
                for item in status.suggested_merges
            ),
            *(
                self._dispute(item, (item.class_name, item.looks_like) in merged)
                for item in status.disputes
            ),
            *self._with_the_upgrade(status.unpaired),
            *self._with_pieces(status),
            *self._with_devices(status),
        ]

    def _with_the_head(self, status: FleetStatus) -> Iterator[Problem]:
        if status.quality.trend == "falling" and status.quality.changed_by:
            yield from self._fall(*status.quality.changed_by, dropped=status.dropped)
        if status.held_back == "pin":
            version = next((head.version for head in status.heads if head.in_force), None)
            yield Problem(
                [f"Head {version} is pinned, so devices get nothing that is learned since."],
                [Remedy("To publish the newest", self.command("unpin"))],
            )
        if status.held_back == "rollback":
            yield Problem(
                ["The head was rolled back. The next one will be made from all of the data again."],
                [Remedy("To hold this one while you drop the bad data", self.command("pin"))],
            )
        if status.held_back == "untrained":
            yield Problem(["No head has the last tasks: their rounds need a device online."], [])

    def _fall(self, first: int, last: int, *, dropped: list[Portion]) -> Iterator[Problem]:
        """Yield the problem of a fall in accuracy.

        It is no problem once the operator has dropped something of those tasks.
        """
        if any(first <= item.last_task <= last for item in dropped):
            return
        cause = f"task {last}" if first == last else f"one of tasks {first} to {last}"
        remedies = [
            Remedy(
                f"To see what task {task} brought",
                self.command("drop", "--task", str(task), "--dry-run"),
            )
            for task in range(first, last + 1)[-_MOST_SUSPECTS:]
        ]
        scoring = self.command("drop", "--task", str(last + 1), "--dry-run")
        remedies.append(Remedy("If the labels that measured it may be wrong", scoring))
        remedies.append(Remedy("To choose an earlier head to pin", self.command("heads")))
        yield Problem([f"Accuracy fell with {cause}."], remedies)

    def _dispute(self, item: Portion, is_another_name: bool) -> Problem:
        parts = ["“", item.class_name, "” from ", item.device_name]
        if item.looks_like:
            parts += [" looks like “", item.looks_like]
        why = "”" if item.looks_like else " is far beyond every class"
        parts.append(f"{why}, so its {item.images:,} images are set aside.")
        device = item.device if item.device == item.device_name else item.device[:12]
        options = f"--device={device}", f"--class={item.class_name}"
        when = "If it is a class of its own" if is_another_name else "If its labels are right"
        remedies = [Remedy(when, self.command("accept", *options, "--set-aside"))]
        if is_another_name:
            return Problem(parts, remedies)
        remedies.append(Remedy("If they are wrong", self.command("drop", *options, "--set-aside")))
        return Problem(parts, remedies)

    def _with_the_upgrade(self, unpaired: list[Portion]) -> Iterator[Problem]:
        if not unpaired:
            return
        parts = ["The upgrade waits for a sound map, since these classes depend on it: "]
        parts += _some_of(item.class_name for item in unpaired)
        if not unpaired[0].device:
            parts[-1] += " In a masked fleet, only new images are paired."
            older = "--before-task", str(max(item.last_task for item in unpaired) + 1)
            when = "Once they are taught anew, to see what dropping the older data would cost"
            yield Problem(parts, [Remedy(when, self.command("drop", *older, "--dry-run"))])
            return
        parts[-1] += " It needs none once these devices have learned their images again: "
        parts += _some_of(item.device_name for item in unpaired)
        first = unpaired[0]
        options = f"--device={first.device[:12]}", f"--class={first.class_name}"
        when = "If the images are gone, to give up the largest part"
        yield Problem(parts, [Remedy(when, self.command("drop", *options))])

    def _with_pieces(self, status: FleetStatus) -> Iterator[Problem]:
        privacy = status.privacy
        if privacy.helper and (cause := _HELPER_PROBLEMS.get(privacy.helper.state)):
            waiting = f" Views that wait for it: {privacy.awaiting_helper:,}. "
            yield Problem([cause + waiting, privacy.helper.detail], [])
        for name, waits in privacy.waiting.items():
            if waits.lacks_views and name not in status.classes and name not in status.blocked:
                lacks = f"Views that it lacks: {waits.lacks_views:,}."
                if waits.lacks_devices:
                    lacks += f" Other devices that must teach it: {waits.lacks_devices:,}."
                yield Problem(["“", name, f"” is in no head until it fills a batch. {lacks}"], [])
        for item in privacy.trouble:
            if item.refused:
                why = ": its helper code is revoked or wrong. Its pieces wait for a new one."
                yield Problem(["The helper refuses device ", item.device_name, why], [])
        if suspects := [item for item in privacy.trouble if item.impossible]:
            most = suspects[0].impossible
            names = [item.device_name for item in suspects if item.impossible == most]
            shut_out = Remedy("To shut it out", self.command("revoke", names=(names[0],)))
            yield Problem(
                [
                    "Batches with an impossible mean are set aside. In the most of them: ",
                    ", ".join(names[:_MOST_SUSPECTS]),
                    f" ({most:,}).",
                ],
                [shut_out] if len(names) == 1 else [],
            )

    def _with_devices(self, status: FleetStatus) -> Iterator[Problem]:
        for reason, count in status.extractor_problems.items():
            who = "One device" if count == 1 else f"{count} devices"
            undo = [Remedy("To call the upgrade off", self.command("upgrade", "--rollback"))]
            parts = [f"{who} cannot use an extractor that the fleet offers: ", reason]
            yield Problem(parts, undo if status.upgrade else [])
        for name in status.missing_rounds:
            yield Problem(
                ["Device ", name, " keeps missing rounds, and is not asked for an hour."],
                [Remedy("To shut it out", self.command("revoke", names=(name,)))],
            )

    def for_expired(self, expired: list[Portion]) -> Remedy:
        older = "--before-task", str(max(item.last_task for item in expired) + 1)
        return Remedy(
            "To see what is left out of those tasks", self.command("accept", *older, "--dry-run")
        )

    def next_steps(self, status: FleetStatus) -> list[Remedy]:
        """Return the operator's next steps, for a fleet that knows no class yet."""
        if status.classes or status.blocked:
            return []
        teaching = "fcil-edge learn FOLDER --state DEVICE_DIR --join CODE"
        if status.privacy.mode == "masked":
            teaching += " --helper HELPER_CODE"
        steps = [
            Remedy("Make a join code", self.command("invite")),
            Remedy("Teach a device", teaching),
        ]
        if status.space is None:
            steps.insert(
                0, Remedy("Give it an extractor", self.command("upgrade", "--extractor", "FILE"))
            )
        return steps


def _some_of(names: Iterable[str]) -> list[str]:
    """Return the first few distinct names as one part of a problem, and then the sentence's end."""
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_SUSPECTS
    return [", ".join(distinct[:_MOST_SUSPECTS]), f" and {more:,} more." if more > 0 else "."]
