//! A rank's reader of notices. Each describes a write that went before it, which must have landed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use farwrite::{Error, Node, within};

use super::traffic::{MAX_NODES, check_landed, record};
use crate::support::Outcome;

/// Holds, for each node, how many of its notices have been checked.
pub const HEARD: &str = "heard";

/// It reads until it is dropped, or the node has stopped.
pub struct Reader {
    is_wanted: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Reader {
    pub fn start(node: &Node) -> farwrite::Result<Self> {
        node.pool().alloc::<u64>(HEARD, MAX_NODES)?;
        let (node, is_wanted) = (node.clone(), Arc::new(AtomicBool::new(true)));
        let flag = is_wanted.clone();
        let thread = std::thread::spawn(move || super::rank::tolerate(read(&node, &flag)));
        Ok(Self { is_wanted, thread: Some(thread) })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.is_wanted.store(false, Relaxed);
        self.thread.take().unwrap().join().unwrap();
    }
}

fn read(node: &Node, is_wanted: &AtomicBool) -> Outcome {
    let heard = node.pool().find::<u64>(HEARD)?.expect("it is never released");
    // A peer that has gone has `None`.
    let mut counts = HashMap::new();
    while is_wanted.load(Relaxed) {
        let notice = match within(Duration::from_millis(5), || node.read_notice()) {
            Err(Error::Timeout { .. }) => continue,
            notice => notice?,
        };
        let last = counts.entry(notice.peer.id()).or_insert(Some(0));
        let Some(data) = notice.data else {
            *last = None;
            continue;
        };
        let words: Vec<u64> = bytemuck::pod_collect_to_vec(&data);
        let [number, count, seed, which, generation, offset, len] = words[..] else { panic!("{words:?} came") };
        assert_eq!(last.replace(count), Some(count - 1), "a notice is lost or repeated, or came after its peer's last");
        check_landed(node, [which, generation, offset], &record(seed, len as usize))?;
        heard.copy_from(number as usize, &[count])?;
    }
    Ok(())
}
