//! Launchers' ways of naming hosts and jobs that take more than reading a variable.

use std::fs;
use std::io::Read;

use crate::address::parse_host;

/// The first host of a Slurm list such as `n[001,007-015],m2`, and whether it is the only one.
pub(super) fn first_of_node_list(list: &str) -> Result<(String, bool), String> {
    let (mut host, mut alone, mut rest) = (String::new(), true, list);
    while let Some(at) = rest.find(['[', ',']) {
        host += &rest[..at];
        if rest[at..].starts_with(',') {
            return Ok((parse_host(&host)?, false));
        }
        let (numbers, after) = rest[at + 1..].split_once(']').ok_or("a [ has no ]")?;
        let first = numbers.split([',', '-']).next().unwrap_or_default();
        if first.is_empty() || !first.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(format!("[{numbers}] does not start with a number"));
        }
        host += first;
        alone &= first == numbers;
        rest = after;
    }
    Ok((parse_host(&(host + rest))?, alone))
}

/// The hosts of a machine file, which has one on each line. There is at least one.
pub(super) fn read_machine_file(path: &str) -> Result<Vec<String>, String> {
    const LIMIT: u64 = 64 << 20;
    let mut bytes = Vec::new();
    let read = fs::File::open(path).and_then(|file| file.take(LIMIT + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| format!("cannot read the file: {cause}"))? as u64 > LIMIT {
        return Err("the file is over the limit of 64 MiB".into());
    }
    parse_machine_file(&String::from_utf8_lossy(&bytes))
}

fn parse_machine_file(text: &str) -> Result<Vec<String>, String> {
    if text.contains('\0') {
        return Err("the file is not UTF-8 text".into());
    }
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
    let words = lines.filter_map(|line| line.split('#').next()?.split_whitespace().next());
    let hosts = words.map(parse_host).collect::<Result<Vec<_>, _>>()?;
    if hosts.is_empty() { Err("the file names no host".into()) } else { Ok(hosts) }
}

/// The id of the nearest ancestor of this process whose name ends with `suffix`.
pub(super) fn ancestor_named(suffix: &str) -> Option<String> {
    let mut pid = String::from("self");
    for _ in 0..64 {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, fields) = stat.rsplit_once(')')?;
        if name.ends_with(suffix) {
            return Some(pid);
        }
        pid = fields.split_whitespace().nth(1)?.to_owned();
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_list_gives_its_first_host() {
        for (list, first, alone) in [
            ("n[001,007-015],m2", "n001", false),
            ("gpu7", "gpu7", true),
            ("gpu[07]", "gpu07", true),
            ("a,b[1-2]", "a", false),
            ("rack[2-3]-n[08-11].ib", "rack2-n08.ib", false),
        ] {
            assert_eq!(first_of_node_list(list), Ok((first.into(), alone)));
        }
        for list in ["n[1", "n[]", "n[x]", ",a", "n]"] {
            assert!(first_of_node_list(list).is_err(), "{list}");
        }
    }

    #[test]
    fn a_machine_file_may_come_from_any_editor() {
        for text in ["a\nb\n", "\u{feff}a\r\nb", "# hosts\n\n  a slots=2\rb # last\n\n"] {
            assert_eq!(parse_machine_file(text).unwrap(), ["a", "b"]);
        }
        for text in ["", "\n# none\n", "a\0\n\0"] {
            assert!(parse_machine_file(text).is_err());
        }
    }
}
