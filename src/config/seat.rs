//! Which of its host's ranks a process is, so that those can share the ports out.

use super::numbers::leading_number;
use super::{Config, Variables};

/// Each launcher's variables for the rank within a host and for the number of ranks there, the innermost first.
const LAUNCHERS: [(&str, &str); 7] = [
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE"),
    ("PADDLE_RANK_IN_NODE", "PADDLE_LOCAL_SIZE"),
    ("GASPI_SOCKET", ""),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    // A list such as `8(x2),4`, of which the first number is taken.
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
];

/// A process's place among the ranks of its host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Seat {
    pub rank: usize,
    /// How many ranks the host has, if that is known.
    pub of: Option<usize>,
}

impl Seat {
    /// What the settings or a launcher say. The variables are a launcher's, so no value of theirs is an error.
    pub(super) fn find(config: &Config, env: &Variables<'_>) -> Option<Self> {
        let number = |name| usize::try_from(leading_number(&env.get(name)?, 10)?).ok();
        let launched = LAUNCHERS.iter().find_map(|(rank, size)| Some(Self { rank: number(rank)?, of: number(size) }));
        match config.local_rank {
            Some(rank) => Some(launched.filter(|seat| seat.rank == rank).unwrap_or(Self { rank, of: None })),
            None => launched,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_launchers_local_rank_is_found_without_a_job() {
        let find = |local_rank, variables: &str| {
            let lookup = |name: &str| {
                let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
            };
            let seat = Seat::find(&Config { local_rank, ..Config::default() }, &Variables(&lookup));
            seat.map(|seat| (seat.rank, seat.of))
        };
        assert_eq!(find(None, "SLURM_LOCALID=0 LOCAL_RANK=3 LOCAL_WORLD_SIZE=8"), Some((3, Some(8))));
        assert_eq!(find(None, "GASPI_SOCKET=1"), Some((1, None)));
        assert_eq!(find(None, "SLURM_LOCALID=5 SLURM_STEP_TASKS_PER_NODE=8(x2),4"), Some((5, Some(8))));
        assert_eq!(find(None, "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2"), Some((1, Some(2))));
        assert_eq!(find(Some(2), "LOCAL_RANK=3 LOCAL_WORLD_SIZE=8"), Some((2, None)));
        assert_eq!(find(None, "LOCAL_RANK=-1"), None);
    }
}
