"""What the tests of masked fleets share."""


def teach(fleet, label, devices=(0, 1, 2), count=4):
    """Each of `devices` learns `count` images, in one task. Returns them, by device."""
    images = {n: fleet.images(label, count) for n in devices}
    with fleet.task():
        for n, own in images.items():
            fleet[n].learn(own, label)
    return images


def reasons(device):
    return {(item.name, item.reason): item.images for item in device.counts.left_out}
