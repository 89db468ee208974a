"""The C interface's own checks, which the package's never let a call reach."""

import ctypes
import re
import struct
import subprocess
from ctypes import byref, c_double, c_size_t, c_uint64, c_void_p

import farwrite as fw
from conftest import ROOT
from farwrite import _header
from farwrite._dtypes import DTYPES

HEADER = re.sub(r"//.*", "", (ROOT / "include" / "farwrite.h").read_text())
CODES = {name: int(value) for name, value in re.findall(r"#define FW_(\w+) (-?\d+)\n", HEADER)}
OK, CLOSED, INVALID = CODES["OK"], CODES["CLOSED"], CODES["INVALID_ARGUMENT"]
FUNCTIONS = {name: text.split(",") for name, text in re.findall(r"\nfw_status (fw_\w+)\(([^)]*)\);", HEADER)}
TAKE_A_HANDLE = [name for name, parameters in FUNCTIONS.items() if re.fullmatch(r"fw_handle \w+", parameters[0])]

library = ctypes.CDLL(fw.library_path())
library.fw_last_error.restype = ctypes.c_char_p


def call_with_nulls(name, handle):
    rest = [c_double(0.01) if "double" in parameter else c_uint64(0) for parameter in FUNCTIONS[name][1:]]
    return library[name](c_uint64(handle), *rest)


def new_blob(node):
    blob = c_uint64()
    assert library.fw_node_address(c_uint64(node._handle), byref(blob)) == OK
    return blob


def test_every_function_refuses_a_handle_that_is_stale_or_was_never_given():
    assert len(TAKE_A_HANDLE) > 50
    with fw.Node() as node:
        stale = new_blob(node)
        assert library.fw_free(stale) == OK
        assert library.fw_free(stale) == CLOSED and b"freed" in library.fw_last_error()
    for name in TAKE_A_HANDLE:
        for handle in (0, 1, stale.value, 2**64 - 1):
            assert call_with_nulls(name, handle) in (CLOSED, INVALID), name


def test_no_function_crashes_on_null_pointers_or_a_handle_of_another_kind():
    for name in TAKE_A_HANDLE:
        with fw.Job.from_env() as job:
            segment, peer = job.pool.alloc("x", 1, "uint64"), job.peer(0)
            ring = job.connect_to(0, 0, 1, 1, "uint8")
            for thing in (peer.segment("x"), segment, peer.queue(), ring.tx, ring.rx, peer, job.pool, job.node, job):
                if not name.startswith("fw_free"):
                    assert call_with_nulls(name, thing._handle) != CODES["INTERNAL"], name


def test_the_message_names_the_wrong_handle_or_the_null_pointer():
    with fw.Node() as node:
        assert call_with_nulls("fw_queue_flush", node._handle) == INVALID
        assert library.fw_last_error().endswith(b"is a node, not a queue")
        assert library.fw_node_listen(None, None, c_size_t(0), byref(c_uint64())) == INVALID
        assert library.fw_last_error() == b"the address is a null pointer"
        assert library.fw_node_accept(c_uint64(node._handle), c_double(-2), byref(c_uint64())) == INVALID


def test_each_thread_has_its_own_message():
    def fail(job):
        library.fw_free(c_uint64(job.rank + 1))
        job.barrier()
        return library.fw_last_error()[:1]

    assert fw.Job.local(2, fail) == [b"1", b"2"]


def test_a_message_is_filled_and_read_in_place(ranks):
    @ctypes.CFUNCTYPE(ctypes.c_bool, c_void_p, c_void_p, c_size_t)
    def fill(context, data, count):
        ctypes.memset(data, context, count * 2)
        return context != 1

    def body(job):
        ring, data, count, default = job.connect_to(0, 0, 1, 8, "uint16"), c_void_p(), c_size_t(), c_double(-1)
        tx, rx = c_uint64(ring.tx._handle), c_uint64(ring.rx._handle)
        for context in (1, 2, 3):
            assert library.fw_sender_write_in_place(tx, c_size_t(3), fill, c_void_p(context), default) == OK
        assert library.fw_receiver_peek(rx, default, byref(data), byref(count)) == OK
        assert (count.value, ctypes.string_at(data, 6)) == (3, b"\2" * 6)
        assert library.fw_receiver_consume(rx, default) == OK
        assert ring.read_remote().tobytes() == b"\3" * 6

    ranks(1, body)


def test_the_package_knows_each_element_type_that_the_library_takes():
    def takes(node, code):
        layout = _header.fw_layout((c_size_t * 1)(1), 1, code, 1, 0)
        return library.fw_pool_alloc(c_uint64(node.pool._handle), b"%d" % code, byref(layout), byref(c_uint64())) == OK

    with fw.Node() as node:
        assert {code for code in range(256) if takes(node, code)} == set(DTYPES)


def test_a_c_compiler_lays_the_structures_out_as_the_package_does():
    checks = []
    for name, body in re.findall(r"typedef struct (\w+) {([^}]*)}", HEADER):
        ours = getattr(_header, name)
        if isinstance(ours, struct.Struct):
            # The nth value must land where C has the nth field. A nested structure counts as its own fields.
            fields = re.findall(r"(\w+);", body.replace("local;", ""))
            checks.append(f"sizeof({name}) == {ours.size}")
            values = len(ours.unpack(bytes(ours.size)))
            for number, field in enumerate(fields + ["local"] * (values > len(fields))):
                offset = ours.pack(*(int(each == number) for each in range(values))).index(1)
                checks.append(f"offsetof({name}, {field}) == {offset}")
        else:
            checks.append(f"sizeof({name}) == {ctypes.sizeof(ours)}")
            fields = re.findall(r"(\w+);", body)
            checks += [f"offsetof({name}, {field}) == {getattr(ours, field).offset}" for field in fields]
    assert len(checks) > 40
    source = '#include "farwrite.h"\n' + "".join(f'_Static_assert({check}, "{check}");\n' for check in checks)
    compiler = ["cc", "-fsyntax-only", "-I", ROOT / "include", "-x", "c", "-"]
    subprocess.run(compiler, input=source, text=True, check=True)


def test_a_c_program_gets_the_log(spawn):
    process = spawn("""
        import ctypes, shutil, tempfile
        with tempfile.TemporaryDirectory() as directory:
            library = ctypes.CDLL(shutil.copy(fw.library_path(), directory))
        handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_char_p)(print)
        assert library.fw_set_log_handler(handler, ctypes.c_void_p(42), 3) == 0
        job, peer = ctypes.c_uint64(), ctypes.c_uint64()
        library.fw_job_from_env(None, ctypes.c_size_t(0), ctypes.byref(job))
        library.fw_job_peer(job, ctypes.c_size_t(0), ctypes.c_double(-1), ctypes.byref(peer))
        library.fw_job_close(job)
    """)
    assert "42 3 b'connected" in process.communicate()[0]
