//! The tensor service.

use std::sync::mpsc;

use farwrite::train::service::{Client, ClientOptions, Handler, HandlerResult, Tensors, Worker};
use farwrite::{Error, ErrorKind, Result, bf16};

use crate::harness::{Fabric, briefly, refused, say};

crate::over_every_transport![
    tensors_of_every_size_come_back_whole,
    calls_are_spread_and_several_are_in_flight,
    a_handlers_error_or_panic_reaches_the_caller_and_the_worker_carries_on,
    the_end_of_a_pass_returns_and_zeroes_what_all_clients_gave,
    a_dead_workers_calls_fail_and_later_ones_go_to_the_others,
    a_worker_stops_after_the_calls_before_and_frees_its_port,
];

fn start(fabric: &Fabric, handler: impl FnMut(Tensors) -> HandlerResult + Send + 'static) -> Result<Worker> {
    Worker::start_with("127.0.0.1:0", &fabric.config, handler)
}

fn connect(fabric: &Fabric, workers: &[&str]) -> Result<Client> {
    Client::connect_with(workers, ClientOptions::new().in_flight(3).config(fabric.config.clone()))
}

fn number(value: u32) -> Tensors {
    Tensors::new().with("n", &[], &[value]).unwrap()
}

fn value(tensors: Result<Tensors>) -> Result<u32> {
    Ok(tensors?.get::<u32>("n")?[0])
}

fn tensors_of_every_size_come_back_whole(fabric: &Fabric) -> Result<()> {
    let worker = start(fabric, Ok)?;
    let client = connect(fabric, &[worker.address()])?;
    assert_eq!(client.call(&Tensors::new())?.names().len(), 0);
    for len in [0, 1, (128 << 10) / 8 - 2, 400_001] {
        let ramp: Vec<u64> = (0..len as u64).collect();
        let inputs = Tensors::new().with("odd", &[3], &[bf16::ONE; 3])?.with("größe", &[1, len], &ramp)?;
        // Both directions fill up at once.
        for mut call in [(); 3].map(|()| client.call_async(&inputs).unwrap()) {
            let outputs = call.wait()?;
            assert!(outputs.get::<u64>("größe")? == ramp && outputs.shape("größe")? == [1, len]);
            assert_eq!(outputs.get::<bf16>("odd")?, [bf16::ONE; 3]);
        }
    }
    Ok(())
}

fn calls_are_spread_and_several_are_in_flight(fabric: &Fabric) -> Result<()> {
    let gated = |id: u32| {
        let (gate, opened) = mpsc::channel::<()>();
        let handler = move |inputs| {
            let _ = opened.recv();
            Ok(number(id + value(Ok(inputs))?))
        };
        start(fabric, handler).map(|worker| (worker, gate))
    };
    let ((first, first_gate), (second, second_gate)) = (gated(100)?, gated(200)?);
    let client = connect(fabric, &[first.address(), second.address()])?;
    let mut calls = (0..6).map(|call| client.call_async(&number(call))).collect::<Result<Vec<_>>>()?;
    refused(briefly(|| client.call_async(&number(6))), &["timed out", "room"]);
    drop(second_gate);
    assert_eq!(value(client.call(&number(7)))?, 207, "a busy worker is passed over");
    refused(briefly(|| calls[0].wait()), &["timed out", "worker 0"]);
    drop(first_gate);
    let results = calls.iter_mut().map(|call| value(call.wait())).collect::<Result<Vec<_>>>()?;
    assert_eq!(results, [100, 201, 102, 203, 104, 205]);
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (client, own) = (&client, thread * 20..thread * 20 + 20);
            scope
                .spawn(move || own.for_each(|call| assert_eq!(value(client.call(&number(call))).unwrap() % 100, call)));
        }
    });
    Ok(())
}

fn a_handlers_error_or_panic_reaches_the_caller_and_the_worker_carries_on(fabric: &Fabric) -> Result<()> {
    let worker = start(fabric, |inputs| match value(Ok(inputs))? {
        0 => Err("zero is not welcome".into()),
        1 => panic!("one is {}", "worse"),
        other => Ok(number(other)),
    })?;
    let client = connect(fabric, &[worker.address()])?;
    assert!(matches!(refused(client.call(&number(0)), &["worker 0", "zero is not welcome"]), Error::Handler { .. }));
    refused(client.call(&number(1)), &["panicked: one is worse"]);
    refused(client.call(&Tensors::new()), &["no tensor named \"n\""]);
    assert_eq!(value(client.call(&number(2)))?, 2);
    refused(client.end_pass(1), &["no worker 1"]);
    refused(connect(fabric, &[worker.address(); 2]), &["workers 0 and 1"]);
    Ok(())
}

fn the_end_of_a_pass_returns_and_zeroes_what_all_clients_gave(fabric: &Fabric) -> Result<()> {
    struct Total(u32);
    impl Handler for Total {
        fn call(&mut self, inputs: Tensors) -> HandlerResult {
            self.0 += value(Ok(inputs))?;
            Ok(Tensors::new())
        }

        fn end_pass(&mut self) -> HandlerResult {
            Ok(number(std::mem::take(&mut self.0)))
        }
    }
    let worker = Worker::start_with("127.0.0.1:0", &fabric.config, Total(0))?;
    connect(fabric, &[worker.address()])?.call(&number(100))?;
    let client = connect(fabric, &[worker.address()])?;
    (1..=10).try_for_each(|call| client.call_async(&number(call)).map(drop))?;
    assert_eq!((value(client.end_pass(0))?, value(client.end_pass(0))?), (155, 0));
    Ok(())
}

fn a_dead_workers_calls_fail_and_later_ones_go_to_the_others(fabric: &Fabric) -> Result<()> {
    let never_answer = |_| {
        say("called");
        loop {
            std::thread::park();
        }
    };
    let mut doomed = fabric.child("", |_| start(fabric, never_answer).inspect(|worker| say(worker.address())));
    let survivor = start(fabric, Ok)?;
    let client = connect(fabric, &[&doomed.hear(), survivor.address()])?;
    let in_flight = [client.call_worker_async(0, &number(1))?, client.call_worker_async(0, &number(2))?];
    doomed.hear();
    drop(doomed);
    for mut call in in_flight {
        assert_eq!(refused(call.wait(), &["lost worker 0"]).kind(), ErrorKind::PeerLost);
    }
    for call in 0..4 {
        assert_eq!(value(client.call(&number(call)))?, call);
    }
    assert_eq!(client.live_workers(), [1]);
    refused(client.end_pass(0), &["lost worker 0"]);
    client.stop_all()?;
    refused(client.call(&number(0)), &["no other worker is left"]);
    Ok(())
}

fn a_worker_stops_after_the_calls_before_and_frees_its_port(fabric: &Fabric) -> Result<()> {
    // A host of this test's own, so that no other is given the port while it is free.
    let [.., high, low] = rustix::thread::gettid().as_raw_pid().to_be_bytes();
    let worker = Worker::start_with(&format!("127.79.{high}.{low}:0"), &fabric.config, |inputs: Tensors| Ok(inputs))?;
    let (client, other) = (connect(fabric, &[worker.address()])?, connect(fabric, &[worker.address()])?);
    refused(briefly(|| worker.wait()), &["timed out"]);
    let mut earlier = client.call_async(&number(5))?;
    client.stop(0)?;
    assert_eq!(value(earlier.wait())?, 5);
    worker.wait()?;
    refused(client.call(&number(6)), &["lost worker 0"]);
    refused(other.call(&number(6)), &["lost worker 0"]);
    let again = Worker::start_with(worker.address(), &fabric.config, |inputs: Tensors| Ok(inputs))?;
    again.stop();
    again.wait()
}

#[test]
fn a_tensor_that_does_not_fit_its_description_is_refused() -> Result<()> {
    let mut tensors = number(1);
    refused(tensors.insert("x", &[2, 2], &[0u8; 3]), &["\"x\"", "3 elements", "[2, 2]"]);
    refused(tensors.insert("x", &[usize::MAX, 2], &[0u8; 0]), &["shape"]);
    refused(tensors.insert("n", &[], &[0u8]), &["already"]);
    refused(tensors.get::<f32>("n"), &["uint32", "float32"]);
    refused(Client::connect([""; 0]), &["at least one worker"]);
    assert_eq!(value(Ok(tensors))?, 1);
    Ok(())
}
