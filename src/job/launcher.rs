//! What the launcher's variables say about this process. Every value comes from one launcher.

use sha2::{Digest, Sha256};

use super::hosts;
use super::place::Place;
use crate::address::{Endpoint, parse_host};
use crate::config::{Config, bad_setting, number, variable};
use crate::error::{Error, Result};

/// The most ranks that a job may have.
pub(super) const MOST_RANKS: usize = 1 << 20;

/// Derived ports lie below those that Linux and Kubernetes hand out, and below torch's 29400 and 29500.
const PORTS: std::ops::Range<u16> = 20_000..29_000;

/// The launcher that started this process, as its variables describe it.
///
/// ```
/// match farwrite::Launcher::detect(&farwrite::Config::default())? {
///     Some(launcher) => println!("rank {} of {} under {}", launcher.rank(), launcher.size(), launcher.name()),
///     None => println!("a job of one"),
/// }
/// # Ok::<(), farwrite::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Launcher {
    name: &'static str,
    rank: usize,
    size: usize,
    local_rank: Option<usize>,
    /// `None` in a job of one.
    pub(super) place: Option<Place>,
    /// Whether all ranks are on this machine, so that nothing need listen beyond loopback.
    pub(super) one_machine: bool,
    /// Equal for the ranks of one job, and as far as the launcher allows different for any other.
    pub(super) identity: String,
}

impl Launcher {
    /// `config` with this process's place in the job, and with the rest filled from the variables.
    pub(super) fn placed(&self, config: &Config) -> Result<Config> {
        let (rank, size, local_rank) = (Some(self.rank()), Some(self.size()), self.local_rank());
        Config { rank, size, local_rank, ..config.clone() }.with_env()
    }

    /// Reads the variables that [`Job::from_env_with`](crate::Job::from_env_with) would, without joining anything.
    /// `None` means that no launcher is seen. Of nested launchers ours wins, then torchrun, Paddle, gaspi_run, Open
    /// MPI, MPICH and Slurm.
    pub fn detect(config: &Config) -> Result<Option<Self>> {
        Self::from_variables(config, &variable)
    }

    /// `farwrite`, `torchrun`, `Paddle`, `gaspi_run`, `Open MPI`, `MPICH` or `Slurm`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The rank within this host, if the launcher tells.
    pub fn local_rank(&self) -> Option<usize> {
        self.local_rank
    }

    /// Where the ranks meet, in the syntax of `FARWRITE_RENDEZVOUS`. A job of one meets nowhere.
    pub fn rendezvous(&self) -> Option<String> {
        self.place.as_ref().map(Place::to_string)
    }

    /// What stands in for a launcher where there is none.
    pub(super) fn alone() -> Self {
        let identity = String::new();
        Self { name: OURS.name, rank: 0, size: 1, local_rank: Some(0), place: None, one_machine: true, identity }
    }

    fn from_variables(config: &Config, lookup: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let config = config.with_variables(lookup)?;
        let env = Env(lookup);
        let chosen = config.rendezvous.as_deref().filter(|text| !text.trim().is_empty());
        let chosen = chosen
            .map(|text| Place::parse(text).map_err(|reason| bad_setting("FARWRITE_RENDEZVOUS", text, reason)))
            .transpose()?;
        let Some(family) = env.family(&config)? else { return Ok(None) };
        let (rank, size) = family.rank_and_size(&config, &env)?;
        let layout = (family.layout)(&env, size)?;

        let job_id = config.job_id.clone().unwrap_or_default();
        let digest = Sha256::digest([family.name, &job_id, &layout.identity].join("\0"));
        // `MASTER_ADDR=localhost` may be rank 0's name for itself alone, as under Kubernetes' training operators.
        let loopback_means_one_machine =
            family.rank != "RANK" || layout.one_machine || chosen.is_some() && !layout.certain;
        let place = match chosen {
            _ if size == 1 => None,
            Some(place) => Some(place),
            None => {
                let host = match layout.host? {
                    _ if layout.one_machine => "127.0.0.1".into(),
                    Some(host) => host,
                    None => return Err(family.no_place(size)),
                };
                let port = PORTS.start + u16::from_le_bytes([digest[0], digest[1]]) % (PORTS.end - PORTS.start);
                Some(Place::Address(Endpoint { host, port: port + u16::from(Some(port) == layout.own_port) }))
            }
        };
        let one_machine = match &place {
            None => true,
            Some(Place::Address(endpoint)) => endpoint.is_loopback() && loopback_means_one_machine,
            Some(_) => layout.one_machine && layout.certain,
        };
        Ok(Some(Self {
            name: family.name,
            rank,
            size,
            local_rank: config.local_rank.or(layout.local_rank).or(one_machine.then_some(rank)),
            place,
            one_machine,
            identity: digest[..8].iter().map(|byte| format!("{byte:02x}")).collect(),
        }))
    }
}

struct Family {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    layout: fn(&Env<'_>, usize) -> Result<Layout>,
    /// What else would give a meeting place.
    hint: &'static str,
}

const OURS: Family = Family {
    name: "farwrite",
    rank: "FARWRITE_RANK",
    size: "FARWRITE_SIZE",
    layout: |_, _| Ok(Layout::new()),
    hint: "",
};

const OTHERS: [Family; 5] = [
    Family { name: "torchrun", rank: "RANK", size: "WORLD_SIZE", layout: torchrun, hint: " MASTER_ADDR would do too." },
    Family {
        name: "Paddle",
        rank: "PADDLE_TRAINER_ID",
        size: "PADDLE_TRAINERS_NUM",
        layout: paddle,
        hint: " PADDLE_MASTER would do too.",
    },
    Family { name: "gaspi_run", rank: "GASPI_RANK", size: "GASPI_NRANKS", layout: gaspi, hint: "" },
    Family {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        layout: open_mpi,
        hint: " Pass it on with `mpirun -x FARWRITE_RENDEZVOUS`.",
    },
    Family { name: "MPICH", rank: "PMI_RANK", size: "PMI_SIZE", layout: mpich, hint: "" },
];

const SLURM: Family = Family { name: "Slurm", rank: "SLURM_PROCID", size: "SLURM_NTASKS", layout: slurm, hint: "" };
/// After `srun --preserve-env`, `SLURM_NTASKS` counts the tasks of the whole allocation.
const SLURM_STEP: Family = Family { size: "SLURM_STEP_NUM_TASKS", ..SLURM };

impl Family {
    fn rank_and_size(&self, config: &Config, env: &Env<'_>) -> Result<(usize, usize)> {
        let values = match (config.rank, config.size) {
            (None, None) => (env.number(self.rank)?, env.number(self.size)?),
            ours => ours,
        };
        let lonely = |set, value: usize, unset| bad_setting(set, value, format!("{unset} must be set too"));
        match values {
            (_, Some(size)) if !(1..=MOST_RANKS).contains(&size) => {
                Err(bad_setting(self.size, size, format!("expected a whole number from 1 to {MOST_RANKS}")))
            }
            (Some(rank), Some(size)) if rank >= size => {
                Err(bad_setting(self.rank, rank, format!("there is no rank {rank} where {} is {size}", self.size)))
            }
            (Some(rank), Some(size)) => Ok((rank, size)),
            (Some(rank), None) => Err(lonely(self.rank, rank, self.size)),
            (None, size) => Err(lonely(self.size, size.unwrap_or_default(), self.rank)),
        }
    }

    fn no_place(&self, size: usize) -> Error {
        Error::InvalidArgument(format!(
            "the {size} ranks that {} describes have no place to meet. Set FARWRITE_RENDEZVOUS for all of them: \
             host:port with rank 0's host, file:PATH on a shared file system, or etcd://host:port/prefix.{}",
            self.size, self.hint
        ))
    }
}

/// What a launcher tells besides the rank and the size.
struct Layout {
    local_rank: Option<usize>,
    /// Rank 0's host. A fault in it matters only if no other place is chosen.
    host: Result<Option<String>>,
    /// A port that the launcher itself listens on.
    own_port: Option<u16>,
    one_machine: bool,
    /// Whether the launcher said `one_machine`, which is otherwise a guess from its giving no host.
    certain: bool,
    identity: String,
}

impl Layout {
    fn new() -> Self {
        Self {
            local_rank: None,
            host: Ok(None),
            own_port: None,
            one_machine: false,
            certain: false,
            identity: String::new(),
        }
    }

    /// `one_machine` is `None` if the launcher does not tell.
    fn at(host: Result<Option<String>>, one_machine: Option<bool>) -> Self {
        let guess = matches!(host, Ok(None));
        Self { host, one_machine: one_machine.unwrap_or(guess), certain: one_machine.is_some(), ..Self::new() }
    }
}

fn torchrun(env: &Env<'_>, size: usize) -> Result<Layout> {
    let one_machine = env.number("LOCAL_WORLD_SIZE")?.map(|local| local == size);
    // Each host's agent counts only its own restarts, so hosts may disagree.
    let restarts = if one_machine == Some(false) { String::new() } else { env.text("TORCHELASTIC_RESTART_COUNT") };
    Ok(Layout {
        local_rank: env.number("LOCAL_RANK")?,
        own_port: env.parse("MASTER_PORT", |text| number(text, 65_535))?,
        identity: format!("{}\0{restarts}", env.joined(&["MASTER_PORT", "TORCHELASTIC_RUN_ID"])),
        ..Layout::at(env.parse("MASTER_ADDR", parse_host), one_machine)
    })
}

fn paddle(env: &Env<'_>, size: usize) -> Result<Layout> {
    let trainers = env.parse("PADDLE_TRAINER_ENDPOINTS", |text| Endpoint::parse_list(text.trim_end_matches(',')))?;
    let trainers = trainers.unwrap_or_default();
    // A master such as etcd://host:port is a server of Paddle's, and says nothing about rank 0.
    let master = env.parse("PADDLE_MASTER", |text| match text.contains("://") {
        true => Ok(None),
        false => Endpoint::parse_with_optional_port(text).map(Some),
    })?;
    let first = master.flatten().or(trainers.first().cloned());
    let one_machine = (trainers.len() == size).then(|| trainers.iter().all(|other| other.host == trainers[0].host));
    let own_port = first.as_ref().map(|first| first.port);
    Ok(Layout {
        local_rank: env.number("PADDLE_LOCAL_RANK")?.or(env.number("PADDLE_RANK_IN_NODE")?),
        own_port,
        identity: format!("{} {}", own_port.unwrap_or(0), env.text("PADDLE_JOB_ID")),
        ..Layout::at(Ok(first.map(|first| first.host)), one_machine)
    })
}

fn gaspi(env: &Env<'_>, _size: usize) -> Result<Layout> {
    // Often only rank 0's host has the file. All ranks must decide alike, so it is not read if there is a master.
    if let Some(master) = env.parse("GASPI_MASTER", parse_host).transpose() {
        return Ok(Layout::at(master.map(Some), None));
    }
    let machines = env.parse("GASPI_MFILE", hosts::read_machine_file);
    let one_machine = machines.as_ref().ok().and_then(Option::as_ref).map(|all| all.iter().all(|host| *host == all[0]));
    Ok(Layout::at(machines.map(|all| all?.into_iter().next()), one_machine))
}

fn open_mpi(env: &Env<'_>, size: usize) -> Result<Layout> {
    Ok(Layout {
        local_rank: env.number("OMPI_COMM_WORLD_LOCAL_RANK")?,
        identity: env.text("PMIX_NAMESPACE"),
        ..Layout::at(Ok(None), env.number("OMPI_COMM_WORLD_LOCAL_SIZE")?.map(|local| local == size))
    })
}

fn mpich(env: &Env<'_>, size: usize) -> Result<Layout> {
    let one_machine = env.number("MPI_LOCALNRANKS")?.map(|local| local == size);
    Ok(Layout {
        local_rank: env.number("MPI_LOCALRANKID")?,
        // No variable names the job, but on one machine all its ranks descend from one proxy.
        identity: one_machine.filter(|&one| one).and_then(|_| hosts::ancestor_named("pmi_proxy")).unwrap_or_default(),
        ..Layout::at(Ok(None), one_machine)
    })
}

fn slurm(env: &Env<'_>, _size: usize) -> Result<Layout> {
    let nodes = env.parse("SLURM_STEP_NODELIST", hosts::first_of_node_list);
    let one_machine = nodes.as_ref().ok().and_then(Option::as_ref).map(|(_, alone)| *alone);
    Ok(Layout {
        local_rank: env.number("SLURM_LOCALID")?,
        identity: env.joined(&["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"]),
        ..Layout::at(nodes.map(|nodes| Some(nodes?.0)), one_machine)
    })
}

struct Env<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Env<'_> {
    fn family(&self, config: &Config) -> Result<Option<&'static Family>> {
        if config.rank.is_some() || config.size.is_some() {
            return Ok(Some(&OURS));
        }
        // A batch script has a rank and a task count but no step, and salloc's shell is a step with a special id.
        let step = self.number("SLURM_STEP_ID")?;
        let in_step = step.map_or(self.has("SLURM_STEP_NODELIST"), |step| step < 0xffff_fff0);
        let slurm = if self.has(SLURM_STEP.size) { &SLURM_STEP } else { &SLURM };
        // `srun --mpi=pmi2` sets MPICH's variables too, and Slurm's tell more.
        let slurms_pmi = in_step
            && self.has("PMI_JOBID")
            && self.joined(&["PMI_RANK", "PMI_SIZE"]) == self.joined(&[slurm.rank, slurm.size]);
        if self.has("PMI_PORT") && self.has("PMI_ID") && !OTHERS.iter().any(|family| self.has(family.rank)) {
            let reason = "with -pmi-port, mpiexec does not tell a process the job's size; leave that option out";
            return Err(bad_setting("PMI_PORT", self.text("PMI_PORT"), reason));
        }
        Ok(OTHERS.iter().chain([slurm]).filter(|family| self.has(family.rank)).find(|family| match family.name {
            "Slurm" => in_step,
            "MPICH" => !slurms_pmi,
            _ => true,
        }))
    }

    fn text(&self, name: &str) -> String {
        self.0(name).unwrap_or_default().trim().to_owned()
    }

    fn has(&self, name: &str) -> bool {
        !self.text(name).is_empty()
    }

    fn joined(&self, names: &[&str]) -> String {
        names.iter().map(|name| self.text(name)).collect::<Vec<_>>().join("\0")
    }

    fn parse<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>> {
        let text = self.text(name);
        self.has(name).then(|| parse(&text).map_err(|reason| bad_setting(name, &text, reason))).transpose()
    }

    fn number(&self, name: &str) -> Result<Option<usize>> {
        self.parse(name, |text| number(text, u32::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &str) -> Result<Option<Launcher>> {
        let pairs: Vec<_> = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()).collect();
        let lookup = |name: &str| pairs.iter().rev().find(|(key, _)| *key == name).map(|(_, value)| (*value).into());
        Launcher::from_variables(&Config::default(), &lookup)
    }

    fn meeting(variables: &str) -> Endpoint {
        match detect(variables).unwrap().unwrap().place {
            Some(Place::Address(endpoint)) => endpoint,
            other => panic!("{variables}: {other:?}"),
        }
    }

    const TORCH: &str = "RANK=1 WORLD_SIZE=8 MASTER_ADDR=torch MASTER_PORT=29500";
    const PADDLE: &str = "PADDLE_TRAINER_ID=2 PADDLE_TRAINERS_NUM=3 PADDLE_TRAINER_ENDPOINTS=paddle:1,b:1,c:1";
    const GASPI: &str = "GASPI_RANK=3 GASPI_NRANKS=10 GASPI_MASTER=gaspi";
    const OMPI: &str = "OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=11 PMIX_NAMESPACE=7";
    const MPICH: &str = "PMI_RANK=5 PMI_SIZE=12";
    const SLURM: &str =
        "SLURM_PROCID=6 SLURM_NTASKS=13 SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[001,007-015],m2";

    #[test]
    fn the_innermost_launcher_gives_every_value() {
        let nest = [
            ("FARWRITE_RANK=0 FARWRITE_SIZE=2 FARWRITE_RENDEZVOUS=ours:1", "farwrite", 0, 2, "ours"),
            (TORCH, "torchrun", 1, 8, "torch"),
            (PADDLE, "Paddle", 2, 3, "paddle"),
            (GASPI, "gaspi_run", 3, 10, "gaspi"),
            (OMPI, "Open MPI", 4, 11, "127.0.0.1"),
            (MPICH, "MPICH", 5, 12, "127.0.0.1"),
            (SLURM, "Slurm", 6, 13, "n001"),
        ];
        for (depth, &(_, name, rank, size, host)) in nest.iter().enumerate() {
            let variables = nest[depth..].iter().map(|row| row.0).collect::<Vec<_>>().join(" ");
            let launcher = detect(&variables).unwrap().unwrap();
            assert_eq!((launcher.name, launcher.rank, launcher.size), (name, rank, size));
            assert_eq!(meeting(&variables).host, host);
        }
    }

    #[test]
    fn a_batch_script_or_a_stray_size_is_no_launcher() {
        for variables in
            ["", "WORLD_SIZE=8", "SLURM_PROCID=0 SLURM_NTASKS=4", &format!("{SLURM} SLURM_STEP_ID=4294967290")]
        {
            assert!(detect(variables).unwrap().is_none(), "{variables}");
        }
    }

    #[test]
    fn slurms_own_pmi_variables_leave_it_slurm() {
        assert_eq!(meeting(&format!("{SLURM} PMI_RANK=6 PMI_SIZE=13 PMI_JOBID=1.0")).host, "n001");
    }

    #[test]
    fn a_job_on_one_machine_meets_on_loopback() {
        for variables in [
            format!("{TORCH} LOCAL_WORLD_SIZE=8"),
            format!("{PADDLE} PADDLE_TRAINER_ENDPOINTS=a:1,a:2,a:3"),
            format!("{SLURM} SLURM_STEP_NODELIST=n7"),
            "RANK=0 WORLD_SIZE=2".into(),
            "GASPI_RANK=0 GASPI_NRANKS=2".into(),
        ] {
            assert!(
                detect(&variables).unwrap().unwrap().one_machine && meeting(&variables).is_loopback(),
                "{variables}"
            );
        }
        assert!(!detect(&format!("{MPICH} FARWRITE_RENDEZVOUS=file:x")).unwrap().unwrap().one_machine);
    }

    #[test]
    fn localhost_from_a_launcher_does_not_say_that_the_job_is_on_one_machine() {
        let one_machine = |more: &str| detect(&format!("RANK=0 WORLD_SIZE=2 {more}")).unwrap().unwrap().one_machine;
        assert!(!one_machine("MASTER_ADDR=localhost") && !one_machine("MASTER_ADDR=127.0.0.1 LOCAL_WORLD_SIZE=1"));
        assert!(!one_machine("LOCAL_WORLD_SIZE=1 FARWRITE_RENDEZVOUS=localhost:1"));
        assert!(one_machine("MASTER_ADDR=localhost LOCAL_WORLD_SIZE=2"));
        assert!(one_machine("MASTER_ADDR=localhost FARWRITE_RENDEZVOUS=localhost:1"));
    }

    #[test]
    fn another_job_or_restart_has_another_identity_and_another_rank_has_the_same() {
        let identity = |base: &str, change: &str| detect(&format!("{base} {change}")).unwrap().unwrap().identity;
        for (base, change) in [
            (TORCH, "MASTER_PORT=29501"),
            (TORCH, "TORCHELASTIC_RUN_ID=x"),
            (TORCH, "TORCHELASTIC_RESTART_COUNT=1"),
            (OMPI, "PMIX_NAMESPACE=8"),
            (SLURM, "SLURM_JOB_ID=2"),
            (SLURM, "SLURM_STEP_ID=1"),
            (GASPI, "FARWRITE_JOB_ID=b"),
        ] {
            assert_ne!(identity(base, ""), identity(base, change), "{change}");
        }
        assert_eq!(identity(TORCH, ""), identity(TORCH, "RANK=2 WORLD_SIZE=9"));
        let two_hosts = format!("{TORCH} LOCAL_WORLD_SIZE=4 TORCHELASTIC_RESTART_COUNT=0");
        assert_eq!(identity(&two_hosts, ""), identity(&two_hosts, "TORCHELASTIC_RESTART_COUNT=1"));
    }

    #[test]
    fn a_slurm_step_has_its_own_size() {
        assert_eq!(detect(&format!("{SLURM} SLURM_STEP_NUM_TASKS=7")).unwrap().unwrap().size, 7);
    }

    #[test]
    fn torchs_own_port_is_never_taken() {
        for port in PORTS {
            assert_ne!(meeting(&format!("{TORCH} MASTER_PORT={port}")).port, port);
        }
    }

    #[test]
    fn bad_or_missing_values_name_their_variable() {
        for (variables, words) in [
            ("FARWRITE_RANK=0", "FARWRITE_SIZE must be set"),
            ("FARWRITE_SIZE=2 RANK=0 WORLD_SIZE=2", "FARWRITE_RANK must be set"),
            ("FARWRITE_RANK=0 FARWRITE_SIZE=2", "Set FARWRITE_RENDEZVOUS"),
            ("FARWRITE_RENDEZVOUS=nowhere", "FARWRITE_RENDEZVOUS=\"nowhere\""),
            ("RANK=2 WORLD_SIZE=2", "no rank 2 where WORLD_SIZE is 2"),
            ("RANK=x WORLD_SIZE=2", "RANK=\"x\""),
            ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE=\"0\""),
            ("RANK=0 WORLD_SIZE=2000000", "from 1 to 1048576"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a/b", "MASTER_ADDR"),
            ("GASPI_RANK=0 GASPI_NRANKS=2 GASPI_MFILE=/no/such/file", "GASPI_MFILE"),
            (&format!("{OMPI} OMPI_COMM_WORLD_LOCAL_SIZE=4"), "Set FARWRITE_RENDEZVOUS"),
            (&format!("{MPICH} MPI_LOCALNRANKS=4"), "Set FARWRITE_RENDEZVOUS"),
            ("PMI_PORT=host:1 PMI_ID=0", "-pmi-port"),
            (&format!("{SLURM} SLURM_STEP_NODELIST=n[1-"), "SLURM_STEP_NODELIST"),
        ] {
            let message = detect(variables).unwrap_err().to_string();
            assert!(message.contains(words), "{variables}: {message}");
        }
    }
}
