"""Links that share their TLS buffers never see each other's bytes."""

import contextlib
import secrets
import ssl

import pytest

from fcil_aggregator.serving import tls
from fcil_aggregator.serving.encryption import Encryption
from fcil_aggregator.settings import Settings
from fcil_proto.meter import wire_size
from fcil_proto.sockets.trust import client_context


class Peer:
    """A client that has shaken hands with `encryption`."""

    def __init__(self, identity, encryption):
        self.down, self.up = ssl.MemoryBIO(), ssl.MemoryBIO()
        context = client_context(identity.trusted)
        self.client = context.wrap_bio(self.down, self.up, server_hostname=identity.hostname)
        self.link = encryption.begin()
        for _ in range(3):
            with contextlib.suppress(ssl.SSLWantReadError):
                self.client.do_handshake()
            self.down.write(encryption.decrypt(self.link, self.up.read()).reply)

    def sealed(self, text):
        self.client.write(text)
        return self.up.read()


@pytest.fixture
def shared(tmp_path):
    identity = tls.TlsIdentity(Settings(), tmp_path, tls.new_authority())
    encryption = Encryption(identity.context, lambda reason: None)
    return encryption, Peer(identity, encryption), Peer(identity, encryption)


def test_records_of_two_links_arrive_in_pieces_by_turns(shared):
    encryption, *peers = shared
    texts = [secrets.token_bytes(40_000) for _ in peers]
    sealed, found = [peer.sealed(t) for peer, t in zip(peers, texts, strict=True)], [b"", b""]
    for start in range(0, len(sealed[0]), 999):
        for n, peer in enumerate(peers):
            found[n] += encryption.decrypt(peer.link, sealed[n][start : start + 999]).text
    assert found == texts


@pytest.mark.parametrize("ending", ["damage", "close"])
def test_what_follows_the_end_of_one_link_does_not_reach_another(shared, ending):
    encryption, one, other = shared
    data = one.sealed(b"last words")
    if ending == "damage":
        data += one.sealed(b"more")[:-16] + bytes(16)
    else:
        with contextlib.suppress(ssl.SSLWantReadError):
            one.client.unwrap()
        data += one.up.read()
    text, _, has_ended = encryption.decrypt(one.link, data + bytes(5000))
    assert (text, has_ended) == (b"last words", True)
    encryption.end(one.link)
    assert encryption.decrypt(other.link, other.sealed(b"hello")) == (b"hello", b"", False)
    other.down.write(encryption.encrypt(other.link, b"welcome"))
    assert other.client.read() == b"welcome"


@pytest.mark.parametrize("size", [10, 16_380, 16_381, 70_000])
def test_a_frame_takes_the_bytes_that_the_meter_counts(shared, size):
    encryption, peer, _ = shared
    frame = bytes(wire_size(size, up=False, tls=False))
    assert len(encryption.encrypt(peer.link, frame)) == wire_size(size, up=False, tls=True)
