//! What does not depend on a device: the launcher, the limits, and the software transports.

use farwrite::{Config, Error, Launcher, Result, Transport};
use rustix::process::{Resource, getrlimit};

use super::report::{Report, Status};
use super::trial;

/// Enough for a control connection, a queue and a channel each way with a thousand TCP peers.
const ENOUGH_DESCRIPTORS: u64 = 4096;

/// Fails if a variable has a value that no node would accept.
pub fn check(report: &mut Report, config: &Config, launcher: &Result<Option<Launcher>>) -> Result<()> {
    report.add(None, "version", env!("CARGO_PKG_VERSION"));
    report.add(None, "transport", config.transport.unwrap_or(Transport::Auto));
    match launcher {
        Ok(None) => _ = report.add(None, "launcher", "none: a job of one"),
        Ok(Some(launcher)) => {
            let place = launcher.rendezvous().map(|place| format!(", meeting at {place}")).unwrap_or_default();
            let (name, rank, size) = (launcher.name(), launcher.rank(), launcher.size());
            report.add(None, "launcher", format_args!("{name}: rank {rank} of {size}{place}"));
        }
        Err(error) => report.add(None, "launcher", error).mark(
            Status::Fail,
            "Set FARWRITE_RANK, FARWRITE_SIZE and FARWRITE_RENDEZVOUS, which win over a launcher's.",
        ),
    }
    let descriptors = getrlimit(Resource::Nofile).current;
    let row = report.add(None, "descriptors", descriptors.map_or("unlimited".into(), |limit| limit.to_string()));
    if descriptors.is_some_and(|limit| limit < ENOUGH_DESCRIPTORS) {
        row.mark(Status::Warn, "A large job takes several for each peer. Raise the limit with `ulimit -n 65536`.");
    }
    for transport in [Transport::Shm, Transport::Tcp] {
        let check = format!("loopback {transport}");
        match trial::loopback(config, transport) {
            Ok(passed) => _ = report.add(None, &check, passed),
            Err(error @ Error::BadSetting { .. }) => return Err(error),
            Err(error) => report.add(None, &check, &error).mark(
                Status::fail_if(trial::may_use(config, transport)),
                trial::remedy(&error, "Bring the loopback interface up: `ip link set lo up`."),
            ),
        }
    }
    Ok(())
}
