"""PaddlePaddle's C client, called as its ctypes module calls it: with no declared types."""

import contextlib
import ctypes
import os
import socket
import subprocess
from pathlib import Path

import pytest

import farwrite as fw
from conftest import PATIENCE

FILE = Path(__file__).resolve().parents[2] / "tests/dataset/fixtures/paddle.recordio"
RECORDS = [b"record %d;" % i * (i % 7) for i in range(1000)]
paddle = ctypes.cdll.LoadLibrary(fw.library_path())


def set_dataset(client, *paths):
    return paddle.paddle_set_dataset(client, (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths)), len(paths))


def next_record(client):
    pointer = ctypes.c_char_p(b"stale")
    size = paddle.paddle_next_record(client, ctypes.pointer(pointer))
    if size <= 0:
        assert pointer.value is None
        return None if size else b""
    record = ctypes.string_at(pointer, size)
    paddle.mem_free(pointer)
    return record


@contextlib.contextmanager
def running(*line, **options):
    with subprocess.Popen(line, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def reserved_address():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def test_records_run_on_into_the_next_pass_and_the_next_client(command):
    with reserved_address() as address:
        client = paddle.paddle_new_master_client(address.removeprefix("127.0.0.1").encode(), 100)
        with running(command, "master", "--listen", address, stdout=subprocess.DEVNULL):
            assert set_dataset(client, FILE.with_name("padd*.recordio")) == 0
            assert [next_record(client) for _ in range(2500)] == (RECORDS * 3)[:2500]
            paddle.paddle_release_master_client(client)
            client = paddle.paddle_new_master_client(address.encode(), 0)
            assert set_dataset(client, FILE.with_name("samples-v1.recordio")) == 0
            assert [next_record(client) for _ in range(502)] == RECORDS[500:] + RECORDS[:2]
            paddle.paddle_release_master_client(client)


def test_a_failure_is_minus_one_with_its_cause_printed(capfd, tmp_path):
    with fw.Master() as master, reserved_address() as nobody:
        client = paddle.paddle_new_master_client(master.address.encode(), 0)
        assert set_dataset(client, tmp_path / "*.absent") == -1
        assert "*.absent" in capfd.readouterr().err
        assert paddle.paddle_set_dataset(client, None, 1) == paddle.paddle_next_record(client, None) == -1
        assert paddle.paddle_new_master_client(None, 0) == -1
        paddle.paddle_release_master_client(client)
        paddle.mem_free(None)
        assert [next_record(handle) for handle in (client, -1, 0)] == [None] * 3
        assert "closed" in capfd.readouterr().err
        one_second = ctypes.c_int64(0x7BAD << 32 | 1)
        assert paddle.paddle_new_etcd_master_client(nobody.encode(), one_second, 0) == -1
        assert f"after 1.0s waiting for etcd at {nobody}" in capfd.readouterr().err


def test_dropped_tasks_are_printed_and_passed_until_nothing_else_is_left(capfd, tmp_path):
    damaged = FILE.read_bytes()[:-1] + b"!"
    (tmp_path / "a").write_bytes(FILE.read_bytes())
    (tmp_path / "b").write_bytes(damaged)
    with fw.Master() as master:
        client = paddle.paddle_new_master_client(master.address.encode(), 0)
        assert set_dataset(client, tmp_path / "a", tmp_path / "b") == 0
        assert [next_record(client) for _ in range(2000)] == RECORDS * 2
        assert "pass 0 dropped 1000 records" in capfd.readouterr().err
        (tmp_path / "a").write_bytes(damaged)
        assert next_record(client) is None
        paddle.paddle_release_master_client(client)


@pytest.fixture
def etcd(tmp_path):
    subprocess.run([Path(__file__).resolve().parents[2] / "ci/tools/setup", "etcd"], check=True)
    with reserved_address() as clients, reserved_address() as peers:
        urls = dict.fromkeys(["listen-client-urls", "advertise-client-urls"], f"http://{clients}")
        urls |= dict.fromkeys(["listen-peer-urls", "initial-advertise-peer-urls"], f"http://{peers}")
        urls |= {"initial-cluster": f"default=http://{peers}", "data-dir": tmp_path / "etcd"}
        with running("etcd", *(f"--{key}={value}" for key, value in urls.items()), stderr=subprocess.DEVNULL):
            yield f"http://{clients}"


def test_the_etcd_client_follows_the_master(etcd):
    client = paddle.paddle_new_etcd_master_client(etcd.encode(), 120, 100)
    for start in (0, 1500):
        with fw.Master(etcd=etcd):
            assert set_dataset(client, FILE) == 0
            assert [next_record(client) for _ in range(1500)] == (RECORDS * 3)[start : start + 1500]
    paddle.paddle_release_master_client(client)


def test_ctrl_c_ends_a_wait_for_the_master(spawn):
    code = """
        import ctypes, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        paddle = ctypes.CDLL(fw.library_path())
        client = paddle.paddle_new_master_client(sys.argv[1].encode(), 0)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            paddle.paddle_next_record(client, ctypes.pointer(ctypes.c_char_p()))
        except KeyboardInterrupt:
            print("interrupted")
    """
    with reserved_address() as address:
        process = spawn(code, address, FARWRITE_TIMEOUT=str(10 * PATIENCE))
        assert process.communicate(timeout=PATIENCE) == ("interrupted\n", "")
