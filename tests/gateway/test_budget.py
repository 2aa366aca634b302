from gateway.rounds.budget import ChunkBackoff


def test_a_chunk_that_timed_out_grows_back_slowly_and_no_further_than_it_was():
    backoff, sizes = ChunkBackoff(), []
    for _ in range(15):  # these count for nothing after the timeout
        backoff.note_quick_call()
    backoff.note_timeout()
    for _ in range(64):
        sizes.append(backoff.cut(1024))
        backoff.note_quick_call()
    assert sizes == [256] * 16 + [512] * 16 + [1024] * 32
