//! `farwrite doctor`: checks this host, and with a peer or a launcher the paths between hosts.

mod compare;
mod devices;
mod gpus;
mod host;
mod report;
mod team;
mod trial;

use std::process::ExitCode;
use std::time::Duration;

use farwrite::{Config, Launcher, Result};

use report::{Format, Report};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line, with host, device, check, status, value and fix
    #[arg(long)]
    json: bool,
    /// Wait at this host:port for a doctor with --connect, and check the path between the two
    #[arg(long, value_name = "ADDRESS", conflicts_with = "connect")]
    listen: Option<String>,
    /// Check the path to the doctor that listens at this host:port
    #[arg(long, value_name = "ADDRESS")]
    connect: Option<String>,
    /// Go on without the ranks that have not come after S seconds, and name them
    #[arg(long, value_name = "S", value_parser = crate::run::seconds)]
    join_timeout: Option<Duration>,
}

pub fn main(args: Args) -> ExitCode {
    match examine(&args) {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) => {
            eprintln!("farwrite doctor: {error}");
            ExitCode::from(2)
        }
    }
}

/// Prints the findings, and says whether nothing failed.
fn examine(args: &Args) -> Result<bool> {
    let format = if args.json { Format::Json } else { Format::Text };
    let mut config = Config::default().with_env()?;
    let launcher = Launcher::detect(&config);
    let seen = launcher.as_ref().ok().and_then(Option::as_ref);
    config.local_rank = config.local_rank.or(seen.and_then(Launcher::local_rank));
    let mut report = Report::default();
    host::check(&mut report, &config, &launcher)?;
    let has_rdma = devices::check(&mut report, &config);
    gpus::check(&mut report, &config);
    let member = team::Member { config: &config, format, rows: &report.rows, has_rdma, patience: args.join_timeout };
    let outcome = match (&args.listen, &args.connect, seen) {
        (Some(address), ..) => member.listen(address),
        (_, Some(address), _) => member.connect(address),
        (.., Some(launcher)) if launcher.size() > 1 => member.join(launcher),
        _ => return Ok(format.print(&report.rows)),
    };
    // What is wrong here may be why the others were not reached.
    outcome.inspect_err(|_| _ = format.print(&report.rows))
}
