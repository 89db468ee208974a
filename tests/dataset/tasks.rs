//! The master's rules, in virtual time.

use std::time::Duration;

use farwrite::train::dataset::{Lease, Outcome, TaskQueue};
use proptest::prelude::*;

const START: Duration = Duration::ZERO;
const FAILED: Outcome = Outcome::Failed { delivered: 0 };

#[test]
fn a_lease_runs_out_on_time_and_its_late_report_is_ignored() {
    let (mut queue, minutes) = (TaskQueue::new(1, 3), Duration::from_mins);
    let old = queue.lease(minutes(5)).unwrap();
    assert_eq!(queue.overdue(minutes(24), minutes(20)), None);
    assert_eq!(queue.overdue(minutes(25), minutes(20)), Some(old));
    assert_eq!(queue.report(old.id, FAILED), None);
    let new = queue.lease(minutes(25)).unwrap();
    let before = queue.clone();
    assert_eq!([queue.report(old.id, Outcome::Done), queue.report(old.id, FAILED)], [None, None]);
    assert_eq!((&queue, new.task, new.failures), (&before, 0, 1));
}

#[test]
fn a_task_is_dropped_at_its_fourth_failure_and_tried_again_in_the_next_pass() {
    let mut queue = TaskQueue::new(1, 3);
    let mut end = |outcome| {
        let lease = queue.lease(START).unwrap();
        (lease.pass, queue.report(lease.id, outcome).map(|dropped| dropped.failures))
    };
    assert_eq!([Outcome::Returned { delivered: 0 }; 9].map(&mut end), [(0, None); 9]);
    assert_eq!([FAILED; 5].map(end), [(0, None), (0, None), (0, None), (0, Some(4)), (1, None)]);
}

#[test]
fn after_a_restart_held_tasks_go_out_last_and_their_holders_still_count() {
    let mut queue = TaskQueue::new(3, 0);
    let [living, dead] = [(); 2].map(|()| queue.lease(START).unwrap());
    queue.restart(0);
    assert_eq!(queue.lease(START).unwrap().task, 2);
    assert_eq!(queue.report(living.id, Outcome::Done), None);
    assert_eq!(queue.lease(START).map(|lease| (lease.task, lease.failures)), Some((dead.task, 0)));
    assert_eq!((queue.lease(START), queue.done(), queue.is_held(dead.id)), (None, 1, false));
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn in_any_history_a_pass_ends_when_each_task_is_done_or_dropped_once(
        steps in prop::collection::vec((0..9, 0..4usize), 0..300),
    ) {
        let (mut queue, mut leases, mut settled) = (TaskQueue::new(4, 1), Vec::<Lease>::new(), Vec::new());
        for (step, age) in steps {
            let pass = queue.pass();
            match (step, leases.iter().rev().nth(age).copied()) {
                (0, _) => queue.restart(1),
                (1..=3, _) | (_, None) => leases.extend(queue.lease(START)),
                (_, Some(lease)) => {
                    let outcome = [Outcome::Returned { delivered: 1 }, FAILED, Outcome::Done][(step - 4).min(2) as usize];
                    let is_done = queue.is_held(lease.id) && outcome == Outcome::Done;
                    if queue.report(lease.id, outcome).is_some() || is_done {
                        settled.push((lease.pass, lease.task));
                    }
                }
            }
            let held = leases.iter().filter(|lease| queue.is_held(lease.id)).map(|lease| (lease.pass, lease.task));
            let mut tasks: Vec<_> = held.chain(settled.iter().copied()).collect();
            tasks.sort();
            prop_assert!(tasks.windows(2).all(|pair| pair[0].1 < pair[1].1) && tasks.iter().all(|task| task.0 == pass));
            prop_assert_eq!(queue.pass(), pass + u64::from(settled.len() == 4));
            settled.retain(|_| queue.pass() == pass);
            prop_assert!(queue.waiting() + queue.leased() > 0);
        }
    }
}
