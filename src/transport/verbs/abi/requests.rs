//! The structures of libibverbs that every operation uses, under names of our own.

/// `ibv_sge`.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Gather {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// `ibv_send_wr`.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct WorkRequest {
    pub id: u64,
    pub next: *mut WorkRequest,
    pub gather: *mut Gather,
    pub gather_count: i32,
    pub opcode: u32,
    pub flags: u32,
    /// Big-endian.
    pub immediate: u32,
    pub remote_address: u64,
    /// A read's or write's remote key, in the first half. An atomic's first operand takes both halves.
    pub key_or_operand: [u32; 2],
    pub swap: u64,
    pub atomic_key: u32,
    pub unused: [u64; 7],
}

/// `ibv_wc`. Unless `status` is 0, only `id`, `status`, `vendor_error` and `qp` mean anything.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Completion {
    pub id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_error: u32,
    pub len: u32,
    /// Big-endian.
    pub immediate: u32,
    pub qp: u32,
    pub unused: [u32; 4],
}
