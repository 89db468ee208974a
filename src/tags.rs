//! The channel tags that the library uses itself.
//!
//! Each protocol has a block of 2^56 tags. The constants depend on no feature, so that all builds agree on them.

use std::ops::Range;

/// The tags below this one are the user's, and the others are the library's.
pub(crate) const FIRST_RESERVED: u64 = 1 << 63;

const fn block(number: u64) -> u64 {
    FIRST_RESERVED | (number << 56)
}

/// A rank's hello to the host of a job's meeting.
pub(crate) const RENDEZVOUS_HELLO: u64 = block(1);
/// The host's answer.
pub(crate) const RENDEZVOUS_ANSWER: u64 = block(1) + 1;
/// The signals of a job's barrier.
pub(crate) const BARRIER: u64 = block(1) + 2;

/// The channels of every group. A group's part of its job keeps them apart from those of the other groups.
pub(crate) const COLLECTIVES: u64 = block(2);

/// One rank's requests to another, for all of a job's tables.
pub(crate) const TABLE_REQUESTS: u64 = block(3);
/// The replies. Each connection picks one of these at random, so that it never gets those of an earlier connection.
pub(crate) const TABLE_REPLIES: Range<u64> = block(3) + (1 << 55)..block(4);

/// A client's requests to a worker of the tensor service.
pub(crate) const SERVICE_REQUESTS: u64 = block(4);
/// The worker's replies.
pub(crate) const SERVICE_REPLIES: u64 = block(4) + 1;

/// Both directions between a dataset master and a client.
pub(crate) const DATASET_MASTER: u64 = block(5);

/// Every tag above, in ascending order.
const IN_USE: &[Range<u64>] = &[
    only(RENDEZVOUS_HELLO),
    only(RENDEZVOUS_ANSWER),
    only(BARRIER),
    only(COLLECTIVES),
    only(TABLE_REQUESTS),
    TABLE_REPLIES,
    only(SERVICE_REQUESTS),
    only(SERVICE_REPLIES),
    only(DATASET_MASTER),
];

const fn only(tag: u64) -> Range<u64> {
    tag..tag + 1
}

const _: () = {
    let mut first_free = FIRST_RESERVED;
    let mut index = 0;
    while index < IN_USE.len() {
        let Range { start, end } = IN_USE[index];
        assert!(first_free <= start && start < end, "reserved tags overlap, or are out of order");
        first_free = end;
        index += 1;
    }
};
