use std::collections::VecDeque;

use super::*;

fn ends() -> (Pipe, Pipe) {
    let (near, far) = Socket::pair().unwrap();
    let first = Pipe::create(near).unwrap();
    (first, Pipe::join(far).unwrap())
}

fn send(pipe: &mut Pipe, bytes: &[u8]) -> bool {
    pipe.send(bytes.len(), |into, stores| stores.copy(Span::new(bytes), into)).unwrap()
}

fn take(pipe: &mut Pipe, most: usize) -> io::Result<Vec<u8>> {
    let (arrived, mut bytes) = (pipe.arrived()?, Vec::new());
    arrived.part(0, arrived.len().min(most)).append_to(&mut bytes);
    pipe.consume(bytes.len());
    Ok(bytes)
}

/// Whether its socket has a byte, which it then no longer has.
fn is_woken(pipe: &Pipe) -> bool {
    pipe.socket.receive_span(SpanMut::new(&mut [0; 8])).unwrap() > 0
}

#[test]
fn a_pipe_is_a_queue_of_bytes_however_full_it_gets() {
    let (mut writer, mut reader) = ends();
    let lengths = [1, RECORD, 56, 57, RECORD - 1, ALIGNED_FROM - 1, ALIGNED_FROM, 5000, RECORD];
    let pattern: Vec<u8> = (1..=251).cycle().take(2 * RECORD).collect();
    let (mut model, mut refusals) = (VecDeque::<u8>::new(), 0);
    for (step, len) in lengths.into_iter().cycle().take(600).enumerate() {
        let record = &pattern[step..step + len];
        while !send(&mut writer, record) {
            refusals += 1;
            let bytes = take(&mut reader, 10_000).unwrap();
            assert!(!bytes.is_empty() && model.drain(..bytes.len()).eq(bytes));
        }
        model.extend(record);
    }
    writer.finish_sending();
    while let Ok(bytes) = take(&mut reader, RECORD) {
        assert!(!bytes.is_empty() && model.drain(..bytes.len()).eq(bytes));
    }
    assert!(model.is_empty() && refusals > 0 && writer.written > 5 * RING);
}

#[test]
fn an_end_is_woken_once_and_only_for_what_it_asked() {
    let (mut writer, mut reader) = ends();
    assert!(reader.arm(true, false));
    assert!(send(&mut writer, &[1]) && is_woken(&reader));
    assert!(send(&mut writer, &[2]) && !is_woken(&reader));
    assert!(!reader.arm(true, false));

    assert!(writer.arm(true, false));
    assert!(take(&mut reader, 1).unwrap() == [1] && !is_woken(&writer));
    assert!(!writer.arm(true, true));
    while send(&mut writer, &[3; RECORD]) {}
    assert!(writer.arm(true, true));
    assert!(take(&mut reader, 1).unwrap() == [2] && is_woken(&writer));
}

#[test]
fn what_was_sent_outlasts_its_sender() {
    let (mut writer, mut reader) = ends();
    assert!(send(&mut writer, &[7; 3]));
    // A child that another test is starting may hold a copy of the descriptor.
    writer.socket.shutdown(std::net::Shutdown::Both).unwrap();
    drop(writer);
    reader.hear();
    assert_eq!(take(&mut reader, 9).unwrap(), [7; 3]);
    assert_eq!(take(&mut reader, 9).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    assert_eq!(reader.send(1, |_, _| ()).unwrap_err().kind(), io::ErrorKind::BrokenPipe);
}

#[test]
fn a_word_out_of_range_is_an_error() {
    let first_length = WORDS;
    let cases =
        [(first_length, 0), (first_length, 57), (first_length, u64::MAX), (Word::Written as usize, RING + LINE as u64)];
    for (offset, value) in cases {
        let (mut writer, mut reader) = ends();
        assert!(send(&mut writer, &[7; 8]));
        word_at(&writer.memory, writer.near + offset).store(value, Relaxed);
        assert_eq!(take(&mut reader, 8).unwrap_err().kind(), io::ErrorKind::InvalidData, "{value} at {offset}");
    }
    let (mut writer, reader) = ends();
    while send(&mut writer, &[7; RECORD]) {}
    reader.word(reader.near, Word::Read).store(writer.written + 1, Relaxed);
    assert_eq!(writer.send(RECORD, |_, _| ()).unwrap_err().kind(), io::ErrorKind::InvalidData);
}
