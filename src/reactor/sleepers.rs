//! The tasks that wait on a node, and which of them are due. It takes no lock and runs no waker.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::Instant;

use super::Token;
use crate::sys::{EventCount, Futex};

/// A task sleeps until its event count is woken, its time has come, or a socket with its token is ready.
///
/// Waking a task takes it off this list, so it puts itself back at each poll that finds nothing.
#[derive(Default)]
pub(super) struct Sleepers {
    tasks: BTreeMap<Token, Sleeper>,
    /// By the number of their event count.
    groups: BTreeMap<usize, Group>,
    timers: BTreeSet<(Instant, Token)>,
}

struct Sleeper {
    waker: Waker,
    event: Option<usize>,
    until: Option<Instant>,
}

struct Group {
    /// That of the event count when the oldest of these armed it. If the others came later, they are woken early.
    generation: u32,
    tokens: BTreeSet<Token>,
}

impl Sleepers {
    /// Lists a task that is not listed, and arms its event count. The task must check its condition after this.
    pub fn add<F: Futex>(
        &mut self,
        token: Token,
        waker: Waker,
        event: Option<(usize, &EventCount<F>)>,
        until: Option<Instant>,
    ) {
        if let Some((number, count)) = event {
            let generation = count.arm_for_task();
            self.groups.entry(number).or_insert(Group { generation, tokens: BTreeSet::new() }).tokens.insert(token);
        }
        self.timers.extend(until.map(|until| (until, token)));
        self.tasks.insert(token, Sleeper { waker, event: event.map(|(number, _)| number), until });
    }

    pub fn remove(&mut self, token: Token) -> Option<Waker> {
        let Sleeper { waker, event, until } = self.tasks.remove(&token)?;
        if let Some(until) = until {
            self.timers.remove(&(until, token));
        }
        if let Some(number) = event
            && let Some(group) = self.groups.get_mut(&number)
        {
            group.tokens.remove(&token);
            if group.tokens.is_empty() {
                self.groups.remove(&number);
            }
        }
        Some(waker)
    }

    /// Takes the tasks whose event count has been woken, given the `generation` of each now.
    pub fn take_woken(&mut self, generation: impl Fn(usize) -> u32, due: &mut Vec<Waker>) {
        let woken = self.groups.extract_if(.., |&number, group| generation(number) != group.generation);
        let tokens: Vec<_> = woken.flat_map(|(_, group)| group.tokens).collect();
        due.extend(tokens.into_iter().filter_map(|token| self.remove(token)));
    }

    /// Takes the tasks whose time has come, and says when that of the next one will.
    pub fn take_overdue(&mut self, now: Instant, due: &mut Vec<Waker>) -> Option<Instant> {
        loop {
            let &(until, token) = self.timers.first()?;
            if until > now {
                return Some(until);
            }
            due.extend(self.remove(token));
        }
    }

    pub fn take_all(&mut self) -> Vec<Waker> {
        std::mem::take(self).tasks.into_values().map(|sleeper| sleeper.waker).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::task::Wake;

    use loom::sync::atomic::Ordering::Relaxed;
    use loom::sync::atomic::{AtomicBool, AtomicU32};
    use loom::sync::{Arc, Condvar, Mutex};

    use super::*;
    use crate::sys::Doorbell;
    use crate::sys::model::Model;

    /// A descriptor or a parked task. It has no time limit, so a lost wake-up is a deadlock that loom reports.
    #[derive(Default)]
    struct Latch(Mutex<bool>, Condvar);

    impl Latch {
        fn set(&self) {
            *self.0.lock().unwrap() = true;
            self.1.notify_all();
        }

        fn take(&self) {
            let mut is_set = self.0.lock().unwrap();
            while !std::mem::take(&mut *is_set) {
                is_set = self.1.wait(is_set).unwrap();
            }
        }
    }

    impl Wake for Latch {
        fn wake(self: std::sync::Arc<Self>) {
            self.set();
        }
    }

    #[derive(Default)]
    struct Node {
        counter: AtomicU32,
        event: EventCount<Model>,
        doorbell: Doorbell<Model>,
        descriptor: Latch,
        sleepers: Mutex<Sleepers>,
        is_closed: AtomicBool,
    }

    impl Node {
        fn notify(&self) {
            self.counter.fetch_add(1, Relaxed);
            if self.event.wake() && self.doorbell.disarm() {
                self.descriptor.set();
            }
        }

        fn run_progress_thread(&self) {
            while !self.is_closed.load(Relaxed) {
                let mut due = Vec::new();
                self.doorbell.arm();
                self.sleepers.lock().unwrap().take_woken(|_| self.event.generation(), &mut due);
                due.into_iter().for_each(Waker::wake);
                self.descriptor.take();
                self.doorbell.disarm();
            }
        }

        fn list(&self, token: Token, waker: Waker) {
            let mut sleepers = self.sleepers.lock().unwrap();
            sleepers.remove(token);
            sleepers.add(token, waker, Some((0, &self.event)), None);
        }

        fn await_count(&self, count: u32, while_listed: impl Fn()) {
            let task = std::sync::Arc::<Latch>::default();
            loop {
                self.list(0, task.clone().into());
                if self.counter.load(Relaxed) == count {
                    return;
                }
                while_listed();
                task.take();
            }
        }
    }

    fn check(notifications: u32, beside: fn(&Node)) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            let node = Arc::new(Node::default());
            let (peer, progress) = (node.clone(), node.clone());
            let peer = loom::thread::spawn(move || (0..notifications).for_each(|_| peer.notify()));
            let progress = loom::thread::spawn(move || progress.run_progress_thread());
            node.await_count(notifications, || beside(&node));
            peer.join().unwrap();
            assert_eq!(node.counter.load(Relaxed), notifications);
            node.is_closed.store(true, Relaxed);
            node.descriptor.set();
            progress.join().unwrap();
        });
    }

    #[test]
    fn a_task_misses_no_wake_up() {
        check(2, |_| {});
    }

    #[test]
    fn a_task_that_arms_later_and_is_cancelled_takes_no_wake_up_from_another() {
        check(1, |node| {
            node.list(1, Waker::noop().clone());
            node.sleepers.lock().unwrap().remove(1);
        });
    }

    #[test]
    fn a_thread_that_arms_meanwhile_takes_no_wake_up_from_a_task() {
        check(1, |node| _ = node.event.arm());
    }
}
