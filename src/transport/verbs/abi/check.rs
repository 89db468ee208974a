//! Has a C compiler compare our declarations with `infiniband/verbs.h`: sizes, offsets, types, constants and
//! signatures.
//!
//! The numbers are those of this build. They hold on every 64-bit Linux, since no declared field depends on more.

use std::alloc::Layout;
use std::io::Write;
use std::process::{Command, Stdio};

use super::super::ibv::FUNCTIONS;
use super::{CONSTANTS, PREFIXES, WHOLE};
use super::{Completion, Gather, WorkRequest};

pub struct Structure {
    pub name: &'static str,
    pub in_c: &'static str,
    pub layout: Layout,
    pub fields: &'static [Field],
}

pub struct Field {
    pub in_c: &'static str,
    pub offset: usize,
    pub size: usize,
    pub rust_type: &'static str,
}

macro_rules! field {
    ($structure:ident, $field:ident, $in_c:expr, $type:ty) => {
        $crate::transport::verbs::abi::check::Field {
            in_c: $in_c,
            offset: std::mem::offset_of!($structure, $field),
            size: size_of::<$type>(),
            rust_type: stringify!($type),
        }
    };
}
pub(super) use field;

/// A structure that has names of our own. It does not compile if a field is left out or has another type.
macro_rules! renamed {
    ($name:ident = $in_c:literal { $($field:ident: $type:ty = $field_in_c:literal,)* }) => {{
        let _ = |$name { $($field),* }: $name| -> ($($type,)*) { ($($field,)*) };
        let fields = &[$(field!($name, $field, $field_in_c, $type)),*];
        Structure { name: stringify!($name), in_c: $in_c, layout: Layout::new::<$name>(), fields }
    }};
}

const RENAMED: &[Structure] = &[
    renamed!(Gather = "struct ibv_sge" {
        address: u64 = "addr",
        len: u32 = "length",
        key: u32 = "lkey",
    }),
    renamed!(WorkRequest = "struct ibv_send_wr" {
        id: u64 = "wr_id",
        next: *mut WorkRequest = "next",
        gather: *mut Gather = "sg_list",
        gather_count: i32 = "num_sge",
        opcode: u32 = "opcode",
        flags: u32 = "send_flags",
        immediate: u32 = "imm_data",
        remote_address: u64 = "wr.atomic.remote_addr",
        key_or_operand: [u32; 2] = "wr.atomic.compare_add",
        swap: u64 = "wr.atomic.swap",
        atomic_key: u32 = "wr.atomic.rkey",
        unused: [u64; 7] = "_rest",
    }),
    // The same bytes, as a read or a write uses them.
    Structure {
        name: "WorkRequest",
        in_c: "struct ibv_send_wr",
        layout: Layout::new::<WorkRequest>(),
        fields: &[
            field!(WorkRequest, remote_address, "wr.rdma.remote_addr", u64),
            field!(WorkRequest, key_or_operand, "wr.rdma.rkey", u32),
        ],
    },
    renamed!(Completion = "struct ibv_wc" {
        id: u64 = "wr_id",
        status: u32 = "status",
        opcode: u32 = "opcode",
        vendor_error: u32 = "vendor_err",
        len: u32 = "byte_len",
        immediate: u32 = "imm_data",
        qp: u32 = "qp_num",
        unused: [u32; 4] = "_rest",
    }),
];

const PREAMBLE: &str = r#"
#define _compat_ibv_port_attr ibv_port_attr
#include <infiniband/verbs.h>
#define CHECK(condition) _Static_assert(condition, #condition)
typedef void c_void;
typedef char c_char;
typedef int c_int;
typedef unsigned c_uint;
typedef int32_t i32;
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef size_t usize;
"#;

/// A pointer or a named type, as C spells it.
fn c_type(rust: &str) -> String {
    match rust.trim().split_once(char::is_whitespace) {
        Some(("*mut", target)) => format!("{} *", c_type(target)),
        Some(("*const", target)) => format!("{} const *", c_type(target)),
        _ => rust.into(),
    }
}

/// The condition that `pointer` has the type of a Rust function pointer, if `rust` is one.
fn same_signature(pointer: &str, rust: &str) -> Option<String> {
    let (parameters, result) = rust.split_once('(')?.1.split_once(')')?;
    let parameters: Vec<_> = parameters.split_terminator(',').map(c_type).collect();
    let parameters = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
    let result = result.split_once("->").map_or("void".into(), |(_, result)| c_type(result));
    Some(format!("__builtin_types_compatible_p(__typeof__({pointer}), {result} (*)({parameters}))"))
}

/// The condition that `member` has the type `rust`. An array stands for mere bytes, so it has none.
fn same_type(member: &str, rust: &str) -> Option<String> {
    if rust.starts_with('[') {
        return None;
    }
    let plain = || format!("__builtin_types_compatible_p(__typeof__({member}), {})", c_type(rust));
    Some(same_signature(member, rust).unwrap_or_else(plain))
}

fn conditions() -> Vec<String> {
    let mut all = Vec::new();
    for (name, value) in CONSTANTS {
        all.push(format!("{name} == {value}"));
    }
    for Structure { in_c, layout, .. } in WHOLE.iter().chain(RENAMED) {
        all.push(format!("sizeof({in_c}) == {}", layout.size()));
        all.push(format!("_Alignof({in_c}) == {}", layout.align()));
    }
    for Structure { in_c, layout, .. } in PREFIXES {
        all.push(format!("sizeof({in_c}) >= {}", layout.size()));
    }
    for structure in structures() {
        for Field { in_c, offset, size, rust_type } in structure.fields {
            if in_c.starts_with('_') {
                continue;
            }
            let member = format!("(({} *)0)->{in_c}", structure.in_c);
            all.push(format!("offsetof({}, {in_c}) == {offset}", structure.in_c));
            all.push(format!("sizeof({member}) == {size}"));
            all.extend(same_type(&member, rust_type));
        }
    }
    for (name, rust_type) in FUNCTIONS {
        all.push(same_signature(&format!("&{name}"), rust_type).unwrap());
    }
    all
}

fn structures() -> impl Iterator<Item = &'static Structure> {
    PREFIXES.iter().chain(WHOLE).chain(RENAMED)
}

/// Fails with the compiler's messages unless every condition holds.
fn compile(compiler: &str, conditions: &[String]) -> Result<(), String> {
    // A cross compiler has its own C library, and takes only the verbs headers from the host's directory.
    let mut process = Command::new(compiler)
        .args(["-fsyntax-only", "-idirafter", "/usr/include", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap_or_else(|cause| panic!("cannot run {compiler}: {cause}"));
    let mut source = String::from(PREAMBLE);
    source.extend(structures().map(|Structure { name, in_c, .. }| format!("typedef {in_c} {name};\n")));
    source.extend(conditions.iter().map(|condition| format!("CHECK({condition});\n")));
    process.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = process.wait_with_output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

fn agrees_with(compiler: &str, mutex_size: usize) {
    let mut conditions = conditions();
    // It shows that the C library's headers are those of the architecture that was meant.
    conditions.push(format!("sizeof(pthread_mutex_t) == {mutex_size}"));
    compile(compiler, &conditions).unwrap_or_else(|messages| panic!("{messages}"));
    println!("{compiler}: {} conditions hold", conditions.len());

    let mistakes = [
        same_signature("&ibv_dereg_mr", r#"unsafe extern "C" fn(*mut ibv_qp) -> c_int"#).unwrap(),
        same_type("((struct ibv_mr *)0)->lkey", "c_int").unwrap(),
        "offsetof(struct ibv_mr, rkey) == 36".into(),
        "IBV_QPT_RC == 3".into(),
    ];
    for mistake in mistakes {
        assert!(compile(compiler, &[mistake]).unwrap_err().contains("static assertion failed"));
    }
}

#[test]
#[ignore = "needs verbs.h and a C compiler for x86-64"]
fn the_declarations_are_the_headers_on_x86_64() {
    agrees_with("x86_64-linux-gnu-gcc", 40);
}

#[test]
#[ignore = "needs verbs.h and a C compiler for aarch64"]
fn the_declarations_are_the_headers_on_aarch64() {
    agrees_with("aarch64-linux-gnu-gcc", 48);
}
