"""Link profiles, and how long a task takes over one."""

from dataclasses import asdict, dataclass

from fcil_proto.errors import InputError


@dataclass(frozen=True)
class LinkProfile:
    """The speed of a link: rates `up` and `down` in kbit/s, and `latency`.

    `latency` is the round trip in seconds. In every `period` seconds the link passes nothing for
    the last `outage` seconds.
    """

    up: float
    down: float
    latency: float
    outage: float = 0.0
    period: float = 60.0

    @classmethod
    def parse(cls, text: str) -> "LinkProfile":
        """Return the profile that `text` names or describes.

        `text` is a profile's name, or `rate=20,latency=2` with any of `up`, `down`, `outage` and
        `period`. Raises `InputError` for anything else.
        """
        for name, known in PROFILES.items():
            if name.replace("-", "") == text.strip().lower().replace("-", "").replace(" ", ""):
                return known
        try:
            pairs = (item.split("=") for item in text.split(","))
            values = {key.strip(): float(value) for key, value in pairs}
            rates = dict.fromkeys(["up", "down"], values.pop("rate")) if "rate" in values else {}
            link = cls(**{"latency": 0.0} | rates | values)
            if min(link.up, link.down) > 0 and link.latency >= 0 and 0 <= link.outage < link.period:
                return link
        except (ValueError, TypeError):
            pass
        raise InputError(
            f"{text!r} is not a link. Choose nb-iot, lte-m, 3g, satellite or wi-fi, or write "
            "rate=KBIT_S,latency=SECONDS, adding outage=SECONDS,period=SECONDS if you like."
        )

    def __str__(self) -> str:
        """Return the profile as text that `parse` reads."""
        values = ",".join(f"{key}={value:g}" for key, value in asdict(self).items())
        return next((name for name, known in PROFILES.items() if known == self), values)

    def seconds(self, up: float, down: float, trips: float) -> float:
        """Return the seconds that the link takes to send `up` bytes and receive `down` bytes.

        The bytes go one after another, in `trips` questions and answers.
        """
        busy = up / (125 * self.up) + down / (125 * self.down) + trips * self.latency
        return busy / (1 - self.outage / self.period)


PROFILES = {
    "nb-iot": LinkProfile(up=20, down=20, latency=2.0),
    "lte-m": LinkProfile(up=300, down=300, latency=0.2),
    "3g": LinkProfile(up=700, down=1600, latency=0.3),
    "satellite": LinkProfile(up=128, down=512, latency=0.7, outage=3),
    "wi-fi": LinkProfile(up=20_000, down=20_000, latency=0.01),
}


@dataclass(frozen=True)
class Phase:
    """One device's share of a step in a task: bytes, round trips and seconds of computing."""

    up: float = 0
    down: float = 0
    trips: float = 0
    computing: float = 0

    def seconds(self, link: LinkProfile) -> float:
        return link.seconds(self.up, self.down, self.trips) + self.computing


def task_seconds(
    link: LinkProfile, sharing: list[Phase], a_round: list[Phase], rounds: int, pulling: list[Phase]
) -> float:
    """Return the seconds that a task takes: sharing, `rounds` rounds, and pulling the head.

    Devices work side by side on links of their own, and each step waits for the slowest.
    """
    share, one, pull = (
        max((phase.seconds(link) for phase in step), default=0.0)
        for step in (sharing, a_round, pulling)
    )
    return share + rounds * one + pull
