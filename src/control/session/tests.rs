//! The state machine alone, in virtual time.

use std::collections::VecDeque;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::liveness::{LINGER, Limits};
use super::state::{Duty, Effects, Event, Phase, Reason, Signal, State, Warning};
use crate::error::Error;
use crate::transport::Outage;

const SECOND: Duration = Duration::from_secs(1);
const LIMITS: Limits =
    Limits { silence: Duration::from_secs(30), interval: Duration::from_secs(3), patience: Duration::from_secs(20) };

fn after(peer_maps_memory: bool, events: impl IntoIterator<Item = Event>) -> State {
    let mut state = State::new(LIMITS, peer_maps_memory);
    for event in [Event::Settled].into_iter().chain(events) {
        let _ = state.handle(event);
    }
    state
}

fn lingering() -> State {
    after(false, [Event::Leave(Error::Aborted), Event::Drained])
}

fn tick(outage: Option<Outage>) -> Event {
    Event::Tick { elapsed: SECOND, period: SECOND, outage }
}

/// Repeats `events` until the session is ending, and gives the number of rounds.
fn rounds_until_ending(state: &mut State, events: &[Event]) -> Option<u32> {
    (1..1000).find(|_| {
        for event in events {
            let _ = state.handle(event.clone());
        }
        state.phase() == Phase::Ending
    })
}

#[test]
fn a_silent_peer_is_pinged_and_then_lost_within_the_limit() {
    let mut state = after(false, []);
    let effects: Vec<_> = (0..30).map(|_| state.handle(tick(None))).collect();
    assert_eq!(effects.iter().filter(|effects| effects.signal == Some(Signal::Ping)).count(), 9);
    assert!(
        matches!(&effects[29].warning, Some(Warning::Lost(reason)) if reason.starts_with("it has been silent for 30.0s"))
    );
    assert_eq!(effects[29].duty, Some(Duty::StopServing));
    assert_eq!(rounds_until_ending(&mut after(false, []), &[Event::Heard, tick(None)]), None);
}

#[test]
fn a_silent_path_is_blamed_only_while_the_control_connection_speaks() {
    for (silent_ticks, culprit) in [(0, "its data connection has"), (20, "it has")] {
        let state = after(false, std::iter::repeat_n(tick(None), silent_ticks).chain([tick(Some(Outage::Silent))]));
        assert!(matches!(state.reason(), Some(Reason::Theirs(reason)) if reason.starts_with(culprit)));
    }
}

#[test]
fn a_broken_path_gives_the_control_connection_one_tick_for_a_better_reason() {
    let broken = tick(Some(Outage::Broken("the path".into())));
    assert_eq!(rounds_until_ending(&mut after(false, []), std::slice::from_ref(&broken)), Some(2));
    let state = after(false, [broken.clone(), Event::PeerGone("it died".into()), broken]);
    assert_eq!(state.reason(), Some(&Reason::Theirs("it died".into())));
}

#[test]
fn a_side_that_is_draining_says_so_and_never_gives_up_by_itself() {
    let mut state = after(false, [Event::Leave(Error::Aborted), Event::HeardGoodbye]);
    for _ in 0..100 {
        assert_eq!(
            state.handle(Event::Waited(SECOND)),
            Effects { signal: Some(Signal::Delivering), ..Effects::default() }
        );
    }
    let effects = state.handle(Event::Drained);
    assert_eq!((effects.signal, effects.duty), (Some(Signal::Goodbye), Some(Duty::StopServing)));
}

#[test]
fn after_our_goodbye_a_peer_is_served_for_as_long_as_it_is_delivering() {
    let second = Event::Waited(SECOND);
    let seconds = |limit: Duration| Some(limit.as_secs() as u32 + 1);
    assert_eq!(rounds_until_ending(&mut lingering(), std::slice::from_ref(&second)), seconds(LINGER));
    assert_eq!(rounds_until_ending(&mut lingering(), &[Event::Heard, second.clone()]), seconds(LIMITS.patience));
    assert_eq!(rounds_until_ending(&mut lingering(), &[Event::Heard, Event::HeardDelivering, second]), None);
}

fn any_event() -> impl Strategy<Value = Event> {
    prop::sample::select(vec![
        Event::Settled,
        Event::Heard,
        tick(None),
        tick(Some(Outage::Broken("broken".into()))),
        Event::Leave(Error::Interrupted),
        Event::HeardDelivering,
        Event::HeardGoodbye,
        Event::Waited(3 * SECOND),
        Event::Drained,
        Event::Lose("lost".into()),
        Event::PeerGone("gone".into()),
        Event::Abandon { error: Error::Aborted, reason: "abandoned".into() },
        Event::HungUp,
        Event::StoppedServing,
        Event::Fenced,
        Event::CutOff,
    ])
}

/// One of two sessions that are joined, with what is on its way to it and what its owner has yet to report.
struct Side {
    state: State,
    inbox: VecDeque<Event>,
    owed: VecDeque<Event>,
}

/// Gives an event to side `own`, and passes on its effects as a socket and a node would.
fn drive(sides: &mut [Side; 2], own: usize, event: Event) -> Effects {
    if matches!(event, Event::Fenced) {
        sides[1 - own].inbox.extend([Event::PeerGone("it hung up".into()), Event::HungUp]);
    }
    let effects = sides[own].state.handle(event);
    sides[1 - own].inbox.extend(effects.signal.clone().map(|signal| match signal {
        Signal::Ping => Event::Heard,
        Signal::Delivering => Event::HeardDelivering,
        Signal::Goodbye => Event::HeardGoodbye,
        Signal::Abandon(reason) => Event::PeerGone(reason),
    }));
    sides[own].owed.extend(effects.duty.and_then(|duty| match duty {
        Duty::ProbePaths => None,
        Duty::Drain => Some(Event::Drained),
        Duty::StopServing => Some(Event::StoppedServing),
        Duty::Fence => Some(Event::Fenced),
        Duty::CutOff => Some(Event::CutOff),
    }));
    effects
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

    #[test]
    fn whatever_happens_each_step_of_the_end_comes_once_and_in_order(
        peer_maps_memory: bool,
        events in prop::collection::vec(any_event(), 0..60),
    ) {
        let mut state = State::new(LIMITS, peer_maps_memory);
        let (mut duties, mut warnings, mut has_hung_up) = (Vec::new(), 0, false);
        for event in events {
            let (phase, reason) = (state.phase(), state.reason().cloned());
            has_hung_up |= matches!(event, Event::HungUp);
            let effects = state.handle(event);
            prop_assert!(state.phase() >= phase);
            prop_assert_eq!(state.reason().is_some(), state.phase() > Phase::Open);
            prop_assert!(reason.is_none_or(|reason| state.reason() == Some(&reason)));
            prop_assert!(effects.signal.is_none() || phase < Phase::Ending);
            prop_assert!(state.phase() < Phase::CuttingOff || has_hung_up || !peer_maps_memory);
            warnings += usize::from(effects.warning.is_some());
            duties.extend(effects.duty.filter(|&duty| duty != Duty::ProbePaths));
        }
        let end = duties.strip_prefix(&[Duty::Drain]).unwrap_or(&duties);
        prop_assert!([Duty::StopServing, Duty::Fence, Duty::CutOff].starts_with(end) && warnings <= 1);
    }

    #[test]
    fn two_sides_that_leave_in_any_interleaving_serve_each_other_until_both_have_drained(
        peers_map_memory: bool,
        both_leave: bool,
        choices in prop::collection::vec(0..4usize, 0..40),
    ) {
        let side = || Side { state: after(peers_map_memory, []), inbox: VecDeque::new(), owed: VecDeque::new() };
        let mut sides = [side(), side()];
        for side in &mut sides[..1 + usize::from(both_leave)] {
            side.owed.push_back(Event::Leave(Error::Aborted));
        }
        let mut has_drained = [false; 2];
        for choice in choices.into_iter().chain((0..4).cycle().take(100)) {
            let own = choice % 2;
            let events = if choice < 2 { &mut sides[own].inbox } else { &mut sides[own].owed };
            let Some(event) = events.pop_front() else { continue };
            has_drained[own] |= matches!(event, Event::Drained);
            let effects = drive(&mut sides, own, event);
            prop_assert_eq!(effects.warning, None);
            prop_assert!(effects.duty != Some(Duty::StopServing) || has_drained == [true; 2]);
        }
        prop_assert!(sides.iter().all(|side| side.state.phase() == Phase::Over && side.state.has_heard_goodbye()));
    }
}
