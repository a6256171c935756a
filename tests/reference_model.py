"""What docs/guides/teach.md promises of a device's record, as plainly as it can be written.

Every image here is a distinct view, but for its subject.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

FLOOR = 5
STRICTEST_FIRST = ["private", "blended", "open"]


@dataclass(eq=False)
class Photo:
    pixels: object
    label: str | None
    """None once it is unlearned."""
    addition: int
    subject: str | None
    is_private: bool
    group: "SharedGroup | None" = None


@dataclass(eq=False)
class SharedGroup:
    photos: list[Photo]
    views: int
    is_open: bool
    told: str | None
    """The label that the fleet has it under."""
    is_dropped: bool = False
    removed_as: str | None = None
    is_lost: bool = False
    """The fleet no longer has its mean, and the device may not send that again."""


def count_views(photos, is_open=False):
    return len({photo if is_open else photo.subject or photo for photo in photos})


class ModelDevice:
    def __init__(self, is_masked):
        self.is_masked = is_masked
        self.photos, self.groups = [], []
        self.chosen = {}

    def sharing(self, label):
        return self.chosen.get(label, "blended")

    def of_class(self, label):
        return [photo for photo in self.photos if photo.label == label]

    def of_addition(self, number):
        return [photo for photo in self.photos if photo.label and photo.addition == number]

    def labels(self):
        return sorted({photo.label for photo in self.photos if photo.label})

    def is_open(self, label):
        return self.sharing(label) == "open" and not self.is_masked

    # The app's calls

    def learn(self, images, label, addition, subject, private):
        private |= self.sharing(label) == "private"
        self.photos += [Photo(image, label, addition, subject, private) for image in images]

    def relabel(self, photos, label):
        """With None, they are unlearned."""
        for photo in photos:
            if photo.label != label:
                photo.label = label
                photo.is_private |= label is not None and self.sharing(label) == "private"

    def set_sharing(self, label, sharing):
        self.chosen[label] = sharing
        if sharing == "private":
            for photo in self.of_class(label):
                photo.is_private |= not (photo.group and self.wanted(photo.group))

    def rename(self, label, new):
        both = [label, new] if self.of_class(new) or new in self.chosen else [label]
        if label in self.chosen or new in self.chosen:
            self.set_sharing(new, min(map(self.sharing, both), key=STRICTEST_FIRST.index))
        self.chosen.pop(label, None)
        self.relabel(self.of_class(label), new)

    def unlearn_class(self, label):
        if self.sharing(label) == "blended":
            self.chosen.pop(label, None)
        self.relabel(self.of_class(label), None)

    def leave(self, withdraw):
        """The next sync tells a fleet of each group that may still be sent."""
        for group in self.groups:
            group.told = None
            if withdraw:
                group.removed_as = None

    # What follows from them

    def may_send(self, group, label):
        return self.sharing(label) == "open" if group.is_open else self.sharing(label) != "private"

    def wanted(self, group):
        """The label that a group should have in the fleet, or None if it should be withdrawn."""
        label, *others = {None if photo.is_private else photo.label for photo in group.photos}
        if others or label is None or group.is_lost:
            return None
        if self.may_send(group, label):
            return label
        stays = group.told == label if self.sharing(label) == "private" else group.told
        return label if stays else None

    def held(self, label):
        return [photo for photo in self.of_class(label) if not (photo.group or photo.is_private)]

    def due_sets(self, label):
        """The sets of held images that are each grouped among themselves."""
        by_addition = defaultdict(list)
        for photo in self.held(label):
            by_addition[photo.addition].append(photo)
        if self.is_open(label):
            return [[photo] for photo in self.held(label)]
        alone = [own for own in by_addition.values() if count_views(own) >= FLOOR]
        return [*alone, [p for own in by_addition.values() if own not in alone for p in own]]

    def sync(self):
        for group in self.groups:
            wanted = self.wanted(group)
            if group.removed_as and wanted not in (None, group.removed_as):
                group.removed_as, group.is_lost = None, not self.may_send(group, wanted)
            group.told = self.wanted(group)
        for label in self.labels():
            is_open = self.is_open(label)
            for photos in self.due_sets(label):
                if (views := count_views(photos)) >= (1 if is_open or self.is_masked else FLOOR):
                    self.groups.append(SharedGroup(photos, views, is_open, label))
                    for photo in photos:
                        photo.group = self.groups[-1]

    def progress(self, label, lost_views):
        """(images, shared views, held views, views needed, sharing), after a sync."""
        shared = sum(group.views for group in self.groups if group.told == label) - lost_views
        held, sharing = count_views(self.held(label)), self.sharing(label)
        least = 1 if self.is_open(label) or self.is_masked else FLOOR
        needed = 0 if shared or sharing == "private" else least - held
        return len(self.of_class(label)), shared, held, needed, sharing

    def places(self):
        """(shared, held, local), after a sync."""
        shared = sum(len(group.photos) for group in self.groups if group.told)
        held = sum(len(self.held(label)) for label in self.labels())
        return shared, held, sum(1 for photo in self.photos if photo.label) - shared - held

    def in_fleets_head(self):
        """Images by label."""
        standing = (g for g in self.groups if g.told and not (g.is_dropped or g.removed_as))
        return Counter(group.told for group in standing for _ in group.photos)

    def never_shared(self):
        """The labels of images that have been in no group."""
        return {photo.label for photo in self.photos if photo.label and not photo.group}
