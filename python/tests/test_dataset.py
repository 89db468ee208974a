"""Record files, sample files and the master, from Python."""

import contextlib
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import farwrite as fw

FIXTURES = Path(__file__).resolve().parents[2] / "tests/dataset/fixtures"
RECORDS = [b"%04d" % number for number in range(100)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "données [数据]").mkdir()
    return tmp_path / "données [数据]"


@pytest.fixture
def master(folder):
    """Its dataset is RECORDS, in tasks of two chunks of five."""
    with fw.RecordWriter(folder / "a.rec", chunk_size=40) as writer:
        for record in RECORDS:
            writer.write(record)
    with fw.Master(state=folder / "state", chunks_per_task=2) as master:
        with fw.MasterClient(master.address) as client:
            assert client.set_dataset(folder / "*.rec")
        yield master


def take(records, count):
    return list(itertools.islice(records, count))


def test_paddles_own_file_is_read():
    assert list(fw.RecordReader(FIXTURES / "paddle.recordio")) == [b"record %d;" % i * (i % 7) for i in range(1000)]


@pytest.mark.parametrize("compressor", [None, "snappy", " GZIP"])
def test_records_come_back_as_written(folder, compressor):
    records = [b"", b"a\0b", bytearray(b"xyz"), memoryview(b"view"), np.arange(300, dtype="u2"), b""]
    with fw.RecordWriter(folder / "file", compressor=compressor, chunk_size=16) as writer:
        for record in records:
            writer.write(record)
        with pytest.raises(fw.InvalidArgument, match="not str"):
            writer.write("text")
    with pytest.raises(fw.Closed):
        writer.write(b"late")
    assert list(fw.RecordReader(folder / "file")) == [bytes(record) for record in records]


def test_bad_files_and_arguments_are_named(folder):
    (folder / "cut").write_bytes((FIXTURES / "paddle.recordio").read_bytes() * 2 + b"\x04\x03")
    reader = fw.RecordReader(folder / "cut")
    assert len(take(reader, 2000)) == 2000
    for words, bad in [
        (r"数据\]/cut: at byte 14300: .* cut off", lambda: next(reader)),
        ("limit of 100", lambda: list(fw.RecordReader(folder / "cut", chunk_limit=100))),
        ("absent", lambda: fw.RecordReader(folder / "absent")),
        (r"no file matches .*\*\.absent", lambda: fw.Feeder(folder / "*.absent", 1)),
        ("not a sample file", lambda: fw.Feeder(folder / "cut", 1)),
        ("not a sample", lambda: fw.parse_sample(b"junk")),
        ("not a compressor", lambda: fw.RecordWriter(folder / "cut", compressor="zip")),
        ("NUL", lambda: fw.RecordReader("a\0b")),
        ("not a path", lambda: fw.Feeder(7, 1)),
        ("not in both", lambda: fw.Master(state=folder, etcd="127.0.0.1:1")),
    ]:
        with pytest.raises(fw.Error, match=words):
            bad()


def test_batches_give_tensors_by_name(folder):
    images = np.arange(60, dtype="f4").reshape(10, 3, 2)
    with fw.SampleWriter(folder / "samples", compressor="snappy", chunk_size=600) as writer:
        writer.write_header(["image", "label", "词"], [np.float32, "int64", "uint16"])
        for label, image in enumerate(images):
            writer.write_sample({"label": label, "image": image.T, "词": [7] * label})
    batches = list(fw.Feeder([folder / "samples"], batch_size=4, epochs=2))
    assert [(batch.epoch, len(batch)) for batch in batches] == [(e, n) for e in (0, 1) for n in (4, 4, 2)]
    last = batches[-1]
    np.testing.assert_array_equal(last["image"], images[8:].transpose(0, 2, 1), strict=True)
    np.testing.assert_array_equal(last.get_tensor("label"), np.array([8, 9]), strict=True)
    assert [words.tolist() for words in batches[0].ragged("词")] == [[], [7], [7, 7], [7, 7, 7]]
    with pytest.raises(fw.InvalidArgument, match="cannot be stacked"):
        last["词"]
    assert [len(batch) for batch in fw.Feeder(folder / "sam*", 4, drop_last=True)] == [4, 4]
    sample = fw.parse_sample(list(fw.RecordReader(folder / "samples"))[3])
    assert (sample["label"].shape, sample["label"], sample["词"].tolist()) == ((), 2, [7, 7])


def test_no_value_is_changed_to_fit_the_header(folder):
    with fw.SampleWriter(folder / "samples", {"x": "uint8"}) as writer:
        for value in [1.5, -1, 256, [1, [2]], ["1"], float("nan"), np.int64(1), np.zeros(2), None]:
            with pytest.raises(fw.InvalidArgument, match="x"):
                writer.write_sample({"x": value})
        with pytest.raises(fw.InvalidArgument, match='no tensor "y"'):
            writer.write_sample({"x": 1, "y": 2})
        writer.write_sample({"x": 255})
    assert [dict(batch)["x"].tolist() for batch in fw.Feeder(folder / "samples", 9)] == [[255]]


@pytest.mark.torch
def test_torch_tensors_of_a_type_that_numpy_lacks_come_back(folder):
    import torch

    values = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    with fw.SampleWriter(folder / "samples", {"x": torch.bfloat16, "y": torch.bfloat16}) as writer:
        writer.write_sample({"x": values, "y": values[2, 1]})
    batch = next(fw.Feeder(folder / "samples", 1))
    assert torch.equal(batch["x"], values[None]) and torch.equal(batch.ragged("y")[0], values[2, 1])


def test_trainers_share_each_pass_exactly(master):
    def train(_):
        with fw.MasterClient(master.address) as client:
            return [list(client.records(number)) for number in range(3)]

    with ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(train, range(3)))
    assert [sorted(itertools.chain(*parts)) for parts in zip(*shares, strict=True)] == [RECORDS] * 3


def test_only_records_that_were_handed_over_count_as_delivered(master, spawn):
    with fw.MasterClient(master.address) as client:
        older = client.records()
        assert take(older, 2) + take(client, 4) + take(older, 2) == RECORDS[:8]
        assert (client.status().done, client.status().leased) == (0, 1)
    leaver = spawn("client = fw.MasterClient(sys.argv[1]); print(next(client.records()))", master.address)
    assert leaver.communicate() == ("b'0008'\n", "")
    with fw.MasterClient(master.address) as client:
        assert (list(client), client.pass_number, list(client)) == (RECORDS[9:], 1, RECORDS)


def test_a_wait_for_a_stuck_trainer_ends_with_its_death_a_time_out_or_ctrl_c(master, spawn):
    stuck = spawn("client = fw.MasterClient(sys.argv[1]); print(next(client.records())); input()", master.address)
    assert stuck.stdout.readline() == "b'0000'\n"
    with fw.MasterClient(master.address) as client:
        assert take(client, 90) == RECORDS[10:]
        with pytest.raises(fw.Timeout):
            next(client.records(timeout=0.05))
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            next(client.records())
        signal.signal(signal.SIGALRM, previous)
        stuck.kill()
        assert list(client) == RECORDS[:10]


def test_a_pass_that_dropped_a_task_raises_after_its_other_records(master, folder):
    with open(folder / "a.rec", "r+b") as file:
        file.seek(145)
        file.write(b"!")
    with fw.MasterClient(master.address) as client:
        records = client.records()
        assert take(records, 90) == RECORDS[:10] + RECORDS[20:]
        with pytest.raises(fw.Exhausted, match=r"a\.rec: at byte 120: .* checksum"):
            next(records)
        [task] = client.status().dropped
        assert (task.pass_number, task.path, task.offset, task.records) == (0, str(folder / "a.rec"), 120, 10)
        assert (client.pass_number, take(client, 1)) == (1, RECORDS[:1])
    master.check()


def test_a_forked_child_neither_writes_nor_reports_for_its_parent(master, folder, spawn):
    code = """
        client, writer = fw.MasterClient(sys.argv[1]), fw.RecordWriter(sys.argv[2])
        writer.write(next(client.records()))
        if os.fork() == 0:
            client.close(), writer.close()
            sys.exit()
        assert os.wait()[1] == 0
        print(client.status().leased, len(list(client)))
    """
    assert spawn(code, master.address, folder / "copy").communicate()[0] == "1 99\n"
    assert list(fw.RecordReader(folder / "copy")) == RECORDS[:1]


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(fw.InvalidArgument, match="it is a pipe"):
        fw.RecordWriter(tmp_path / "pipe")


def test_a_reader_that_is_interrupted_while_it_refills_loses_no_chunk(master, folder, monkeypatch):
    reader, split = fw.RecordReader(folder / "a.rec"), fw._records.split
    first = take(reader, 5)
    monkeypatch.setattr(fw._records, "split", lambda run: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        next(reader)
    monkeypatch.setattr(fw._records, "split", split)
    assert first + list(reader) == RECORDS


def test_threads_that_share_a_reader_get_each_record_once(master, folder):
    reader = fw.RecordReader(folder / "a.rec")
    with ThreadPoolExecutor(4) as pool:
        assert sorted(itertools.chain(*pool.map(list, [reader] * 4))) == RECORDS


def test_a_close_from_another_thread_repeats_and_loses_nothing(master):
    got = []

    def train(client, started):
        with contextlib.suppress(fw.Closed):
            for record in client.records(0):
                got.append(record)
                started.set()
                os.sched_yield()
        started.set()

    with ThreadPoolExecutor(1) as pool:
        for _ in range(12):
            client, started = fw.MasterClient(master.address), threading.Event()
            trainer = pool.submit(train, client, started)
            started.wait()
            client.close()
            trainer.result()
    with fw.MasterClient(master.address) as client:
        assert got + list(client.records(0)) == RECORDS
