//! Each launcher on one machine with nothing else set: the real ones where Debian has them, else their variables.

use std::process::Command;

use crate::ranks::{Process, assert_all_say, lines, ring_on_one_machine, role, together};

#[test]
fn farwrite_run_starts_a_job() {
    let run = [env!("CARGO_BIN_EXE_farwrite"), "run", "-n", "3"];
    assert_eq!(lines(&mut role(&run, "ring")), ring_on_one_machine(3));
    assert_all_say(&lines(&mut role(&[&run[..], &["--transport", "tcp"]].concat(), "ring")), 3, &["tcp loopback"]);
}

#[test]
fn the_variables_of_each_launcher_start_a_job() {
    let machines = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&machines, "here\nhere\n").unwrap();
    for variables in [
        "RANK=# WORLD_SIZE=2 LOCAL_RANK=# LOCAL_WORLD_SIZE=2 MASTER_ADDR=here MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none",
        "PADDLE_TRAINER_ID=# PADDLE_TRAINERS_NUM=2 PADDLE_TRAINER_ENDPOINTS=127.0.0.1:6170,127.0.0.1:6171",
        "GASPI_RANK=# GASPI_NRANKS=2 GASPI_MASTER=localhost",
        "GASPI_RANK=# GASPI_NRANKS=2",
        "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=2",
        "PMI_RANK=# PMI_SIZE=2",
        "SLURM_PROCID=# SLURM_NTASKS=2 SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=here",
    ] {
        let rank = |rank: &str| {
            let mut command = role(&[], "ring");
            command.envs(variables.replace('#', rank).split(' ').filter_map(|pair| pair.split_once('=')));
            // The same test may be running in another checkout.
            command.env("GASPI_MFILE", machines.path()).env("FARWRITE_JOB_ID", machines.path());
            command
        };
        assert_eq!(together(["0", "1"].map(rank)), ring_on_one_machine(2), "{variables}");
    }
}

/// Starts two jobs at once, whose tokens show any mixing.
fn check_two_jobs(launch: impl Fn() -> Command) {
    let jobs = ["a", "b"].map(|token| Process::start(launch().env("JOB_TEST_TOKEN", token)));
    for job in jobs {
        assert_eq!(job.finish(), ring_on_one_machine(3));
    }
}

#[test]
#[ignore = "needs Open MPI: run ci/heavy cluster"]
fn open_mpi_starts_two_jobs_that_do_not_mix() {
    let mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "3"];
    let directory = tempfile::tempdir().unwrap();
    check_two_jobs(|| {
        // Two mpiruns that make one session directory at the same moment can fail.
        let session = tempfile::tempdir_in(&directory).unwrap().keep();
        let mut command = role(&mpirun, "ring");
        command.env("TMPDIR", session);
        command
    });
}

#[test]
#[ignore = "needs MPICH: run ci/heavy cluster"]
fn mpich_starts_two_jobs_that_do_not_mix() {
    check_two_jobs(|| role(&["mpirun.mpich", "-n", "3"], "ring"));
}

#[test]
#[ignore = "needs MPICH: run ci/heavy cluster"]
fn mpich_over_two_hosts_says_what_to_set() {
    let mpirun =
        ["mpirun.mpich", "-launcher", "fork", "-hosts", "localhost,127.0.0.2", "-n", "2", "-disable-auto-cleanup"];
    assert_all_say(&lines(&mut role(&mpirun, "ring")), 2, &["Set FARWRITE_RENDEZVOUS"]);
}

fn under_slurm(launcher: &[&str]) -> Command {
    let mut command = role(launcher, "ring");
    command.env("SLURM_CONF", std::env::var_os("SLURM_CONF").expect("ci/slurm sets this"));
    command
}

#[test]
#[ignore = "needs Slurm: run ci/heavy cluster"]
fn slurm_starts_two_jobs_that_do_not_mix() {
    check_two_jobs(|| under_slurm(&["srun", "-n", "3"]));
    assert_eq!(lines(&mut under_slurm(&["srun", "--mpi=pmi2", "-n", "2"])), ring_on_one_machine(2));
}

#[test]
#[ignore = "needs Slurm: run ci/heavy cluster"]
fn slurm_yields_to_a_launcher_inside_it() {
    let nested = ["srun", "-n", "1", env!("CARGO_BIN_EXE_farwrite"), "run", "-n", "2"];
    assert_eq!(lines(&mut under_slurm(&nested)), ring_on_one_machine(2));
}

#[test]
#[ignore = "needs Slurm: run ci/heavy cluster"]
fn slurm_batch_script_without_srun_is_a_job_of_one() {
    let directory = tempfile::tempdir().unwrap();
    let submit = r#"printf '#!/bin/sh\nexec "$@"\n' >script; sbatch --wait -n 4 -o output script "$@"; cat output"#;
    let mut command = under_slurm(&["sh", "-ec", submit, "sh"]);
    assert_eq!(lines(command.current_dir(&directory)), ring_on_one_machine(1));
}
