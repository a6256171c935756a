from hypothesis import given
from hypothesis import strategies as st

from fcil_learning.masking.batching import WaitingPiece, plan_batches
from fcil_proto import limits

PIECES = st.lists(
    st.builds(
        WaitingPiece, st.integers(0, 6), st.integers(1, 6), st.sampled_from([1, 5, 5, 30, 900])
    ),
    max_size=60,
)


@given(PIECES, st.integers(1, 20), st.integers(1, 4), st.booleans())
def test_every_batch_keeps_the_rules_and_no_piece_is_in_two(pieces, views, devices, large):
    batches = plan_batches(pieces, views, devices, large=large)
    used = [position for batch in batches for position in batch]
    assert len(used) == len(set(used))
    for batch in batches:
        members = [pieces[position] for position in batch]
        assert sum(piece.views for piece in members) >= max(views, *(p.floor for p in members))
        assert len({piece.owner for piece in members}) >= devices


@given(PIECES)
def test_with_no_noise_a_batch_has_at_most_four_times_the_views_that_it_needs(pieces):
    for batch in plan_batches(pieces, 10, 3):
        members = [pieces[position] for position in batch]
        assert sum(p.views for p in members) <= 4 * max(10, *(p.floor for p in members))


@given(PIECES, st.booleans())
def test_nothing_waits_that_a_batch_has_room_for(pieces, large):
    pieces = [piece._replace(floor=5) for piece in pieces]
    is_enough = sum(p.views for p in pieces) >= 10 and len({p.owner for p in pieces}) >= 3
    batches = plan_batches(pieces, 10, 3, large=large)
    assert bool(batches) == is_enough
    if batches and sum(map(len, batches)) < len(pieces):
        assert not large
        assert min(sum(pieces[n].views for n in batch) for batch in batches) > 40 - 6
    assert len(batches) <= 1 or not large


def test_batches_are_as_small_as_the_rules_allow():
    batches = plan_batches([WaitingPiece(n % 30, 4, 5) for n in range(90)], 10, 3)
    assert [len(batch) for batch in batches] == [3] * 30


def test_a_floor_out_of_reach_holds_up_nobody_else():
    pieces = [WaitingPiece("shy", 4, 10_000), *(WaitingPiece(n, 4, 5) for n in range(3))]
    assert plan_batches(pieces, 10, 3) == [[1, 2, 3]]


@given(st.booleans(), st.sampled_from([5, limits.GROUP_VIEWS]))
def test_pieces_that_fill_a_batch_alone_hold_up_nobody_else(large, floor):
    pieces = [WaitingPiece(n, 4, 5) for n in range(3)] + [
        WaitingPiece(9, limits.GROUP_VIEWS, floor)
    ] * 8
    assert plan_batches(pieces, 10, 3, large=large) == [[0, 1, 2]]


def test_no_batch_is_large_enough_to_overflow():
    pieces = [WaitingPiece(n, limits.GROUP_VIEWS // 4, 5) for n in range(12)]
    batches = plan_batches(pieces, 10, 3, large=True)
    assert len(batches) >= 2
    assert max(map(len, batches)) == 4
