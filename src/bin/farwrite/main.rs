//! The `farwrite` command.

mod bench;
mod doctor;
mod host;
mod master;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// One-sided remote writes to named tensors, over RDMA verbs, shared memory and TCP.
#[derive(Parser)]
#[command(name = "farwrite", version)]
#[allow(clippy::large_enum_variant, reason = "there is one value, on the stack")]
enum Command {
    /// Start N ranks of a command on this machine
    Run(run::Args),
    /// Measure latency and throughput, checking the bytes moved
    Bench(bench::Args),
    /// Check this machine's set-up, and say how to mend what is wrong
    Doctor(doctor::Args),
    /// Hand out the tasks of a dataset to trainers
    Master(master::Args),
}

fn main() -> ExitCode {
    let command = Command::parse();
    // When the variable is set, the library checks it and installs the subscriber.
    if std::env::var("FARWRITE_LOG").unwrap_or_default().trim().is_empty() {
        tracing_subscriber::fmt()
            .with_max_level(tracing::Level::WARN)
            .with_ansi(false)
            .with_writer(std::io::stderr)
            .init();
    }
    match command {
        Command::Run(args) => run::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Master(args) => master::main(args),
    }
}
