from octavo.scheduler.block_hashes import hash_block, root_hash
from octavo.scheduler.cache.block_pool import BlockPool


def test_blank_blocks_go_first_then_unused_ones_then_the_longest_idle_tail():
    pool = BlockPool(7)
    older, newer, blank = pool.allocate(2), pool.allocate(2), pool.allocate(1)
    assert older + newer + blank == [0, 1, 2, 3, 4]
    for block_id in older + newer:
        pool.publish(block_id, bytes([block_id]))
    for block_ids in (older, newer, blank):
        pool.free(block_ids)
    assert pool.allocate(4) == [4, 5, 6, 1]
    assert (pool.find(b"\x00"), pool.find(b"\x01")) == (0, None)
    assert pool.allocate(3) == [0, 3, 2]


def test_a_shared_block_is_free_only_after_its_last_holder():
    pool = BlockPool(2)
    pool.publish(pool.allocate(1)[0], b"a")
    pool.share([0])
    pool.free([0])
    assert pool.free_count == 1
    pool.free([0])
    assert (pool.free_count, pool.find(b"a")) == (2, 0)


def test_a_withdrawn_idle_block_is_reused_before_an_unused_one():
    pool = BlockPool(2)
    pool.publish(pool.allocate(1)[0], b"a")
    pool.free([0])
    pool.withdraw_all()
    assert (pool.find(b"a"), pool.allocate(1)) == (None, [0])


def test_a_pool_keeps_no_record_of_unused_blocks():
    assert BlockPool(10**15).allocate(2) == [0, 1]


def test_a_hash_depends_on_salt_parent_tokens_and_extra_key():
    root = root_hash()
    hashes = {
        hash_block(root, [1, 2]),
        hash_block(root, [2, 1]),
        hash_block(root, [1, 2], b"image"),
        hash_block(root_hash(b"salt"), [1, 2]),
        hash_block(hash_block(root, [1, 2]), [1, 2]),
    }
    assert len(hashes) == 5
