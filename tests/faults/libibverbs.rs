//! A libibverbs or a device that is missing or broken is named, and the other transports run without it.

use std::path::Path;
use std::process::Command;

use farwrite::{ErrorKind, Node, Transport};

use crate::support::{Outcome, alone, config, depth, joins, node};

const LIBRARY: &str = "libibverbs.so.1";

/// Asks for verbs, which must fail with one of `reasons`, and then runs without it.
fn runs_without_verbs(device: Option<&str>, reasons: &[&str]) -> Outcome {
    let start = |transport| {
        let mut config = config(transport);
        config.device = device.map(String::from);
        Node::listen_with("127.0.0.1:0", &config)
    };
    let error = start(Transport::Verbs).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(reasons.iter().any(|reason| error.to_string().contains(reason)), "{error}");
    assert_eq!(joins(&start(Transport::Auto)?, &start(Transport::Auto)?)?, Transport::Shm);
    assert_eq!(joins(&start(Transport::Auto)?, &start(Transport::Tcp)?)?, Transport::Tcp);
    Ok(())
}

/// Runs `body` in a process whose loader looks first in a folder that `fill` has filled.
fn with_libraries(fill: impl FnOnce(&Path), body: impl FnOnce() -> Outcome) {
    let folder = tempfile::tempdir().unwrap();
    if depth() == 0 {
        fill(folder.path());
    }
    alone(&["env", &format!("LD_LIBRARY_PATH={}", folder.path().display())], body);
}

fn compile(folder: &Path, name: &str, source: &str, options: &[&str]) {
    std::fs::write(folder.join("source.c"), source).unwrap();
    let mut command = Command::new("cc");
    command.current_dir(folder).args(["-shared", "-fPIC", "-o", name, "source.c"]).args(options);
    assert!(command.status().unwrap().success());
}

#[test]
fn a_missing_device_is_named() -> Outcome {
    // Which is missing first depends on the host.
    runs_without_verbs(Some("none"), &["no RDMA device", "FARWRITE_DEVICE", "cannot load libibverbs.so.1"])
}

#[test]
fn a_damaged_library_gives_the_loaders_reason() {
    let fill = |folder: &Path| std::fs::write(folder.join(LIBRARY), "").unwrap();
    with_libraries(fill, || runs_without_verbs(None, &["/libibverbs.so.1: file too short"]));
}

#[test]
fn a_library_whose_own_dependency_is_missing_names_that() {
    let fill = |folder: &Path| {
        compile(folder, "libgone.so", "int gone;", &[]);
        compile(folder, LIBRARY, "extern int gone; int *used = &gone;", &["-L.", "-lgone"]);
        std::fs::remove_file(folder.join("libgone.so")).unwrap();
    };
    with_libraries(fill, || runs_without_verbs(None, &["libgone.so: cannot open shared object file"]));
}

#[test]
fn a_library_that_calls_an_undefined_function_is_refused_before_the_call() {
    let source = "int absent(void); int ibv_fork_init(void) { return absent(); }";
    let fill = |folder: &Path| compile(folder, LIBRARY, source, &["-Wl,-z,lazy"]);
    with_libraries(fill, || runs_without_verbs(None, &["undefined symbol: absent"]));
}

#[test]
fn a_library_that_lacks_a_function_names_it() {
    let fill = |folder: &Path| compile(folder, LIBRARY, "int ibv_fork_init(void) { return 0; }", &[]);
    with_libraries(fill, || runs_without_verbs(None, &["undefined symbol: ibv_get_device_list"]));
}

#[test]
fn the_library_is_loaded_at_its_first_use_and_not_before() {
    let source = r#"#include <stdlib.h>
        __attribute__((constructor)) void loaded(void) { setenv("LIBIBVERBS_LOADED", "1", 1); }"#;
    let is_loaded = || std::env::var_os("LIBIBVERBS_LOADED").is_some();
    with_libraries(
        |folder| compile(folder, LIBRARY, source, &[]),
        || {
            for transport in [Transport::Shm, Transport::Tcp] {
                joins(&node(transport), &node(transport))?;
            }
            assert!(!is_loaded());
            Node::listen_with("127.0.0.1:0", &config(Transport::Verbs)).unwrap_err();
            assert!(is_loaded());
            Ok(())
        },
    );
}

/// Has another thread fork in the middle of `step`, a C function that calls `take_time`. The child must find it over.
fn a_fork_waits_for(step: &str) {
    let mut source = String::from(
        r#"#include <pthread.h>
        #include <stdlib.h>
        #include <sys/wait.h>
        #include <unistd.h>
        static pthread_t thread;
        static _Atomic int over;
        static void *fork_now(void *unused) {
            int status;
            pid_t child = fork();
            if (child == 0) _exit(over);
            waitpid(child, &status, 0);
            if (WEXITSTATUS(status) == 0) abort();
            return unused;
        }
        static void take_time(void) { pthread_create(&thread, 0, fork_now, 0); usleep(300000); over = 1; }
        __attribute__((destructor)) static void finish(void) { if (!over) abort(); pthread_join(thread, 0); }
        "#,
    );
    source += step;
    // Every other function that farwrite looks up does nothing.
    let words = include_str!("../../src/transport/verbs/ibv/library.rs").split_whitespace();
    for name in words.filter_map(|word| word.strip_suffix(':')).filter(|name| name.starts_with("ibv_")) {
        if !step.contains(name) {
            source += &format!("void *{name}(void) {{ return 0; }}\n");
        }
    }
    let fill = |folder: &Path| compile(folder, LIBRARY, &source, &["-pthread"]);
    with_libraries(fill, || {
        let error = Node::listen_with("127.0.0.1:0", &config(Transport::Verbs)).unwrap_err();
        assert!(error.to_string().contains("no RDMA device"), "{error}");
        Ok(())
    });
}

#[test]
fn a_fork_waits_until_the_library_is_loaded() {
    a_fork_waits_for("__attribute__((constructor)) static void start(void) { take_time(); }");
}

#[test]
fn a_fork_waits_until_the_providers_are_loaded() {
    a_fork_waits_for("void *ibv_get_device_list(void) { take_time(); return 0; }");
}
