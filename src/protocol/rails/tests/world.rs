//! A sender and a receiver with their rails and their control connection, in virtual time.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use super::super::{FarEnds, Host, Receipt, Striped};
use super::Dice;
use super::network::{ModelPath, Wire};
use super::receiver::Receiver;
use crate::error::Result;
use crate::memory::{Access, Extent};
use crate::transport::{Endpoint, striped_capabilities};

const TICK: Duration = Duration::from_millis(200);

enum ToReceiver {
    Stop(usize),
    Echo,
}

enum ToSender {
    Stopped(usize, Receipt),
    Echoed,
    Credit(u64),
}

#[derive(Default)]
pub struct Shared {
    pub now: Cell<Duration>,
    to_receiver: RefCell<VecDeque<ToReceiver>>,
    failed: RefCell<Vec<usize>>,
    echoes: [Cell<u64>; 2],
    pub carried: RefCell<Vec<usize>>,
}

impl Host for Rc<Shared> {
    fn now(&self) -> Duration {
        self.now.get()
    }

    fn buffer(&self, len: usize) -> Result<Extent> {
        Ok(Extent::adopt(vec![0u8; len], Access::Everyone))
    }

    fn count(&self, rail: usize, bytes: usize) {
        self.carried.borrow_mut()[rail] += bytes;
    }

    fn registers(&self) -> bool {
        false
    }

    fn stop_path(&self, rail: usize) {
        self.failed.borrow_mut().push(rail);
    }

    fn send_echo(&self) -> u64 {
        self.to_receiver.borrow_mut().push_back(ToReceiver::Echo);
        self.echoes[0].replace(self.echoes[0].get() + 1) + 1
    }

    fn answered_echoes(&self) -> u64 {
        self.echoes[1].get()
    }
}

/// A rail, and an amount.
type Credit = (usize, u64);

/// An endpoint must be `Send`, so its credit reaches its wire through this.
struct CreditLine(usize, mpsc::Sender<Credit>);

impl Endpoint for CreditLine {
    fn send_credit(&mut self, _: u32, amount: u64) -> bool {
        self.1.send((self.0, amount)).is_ok()
    }
}

pub struct World {
    pub dice: Dice,
    pub striped: Striped<ModelPath, Rc<Shared>>,
    pub receiver: Receiver,
    pub shared: Rc<Shared>,
    pub is_relaxed: bool,
    /// The wire of each rail's latest path.
    wires: Vec<Option<Rc<RefCell<Wire>>>>,
    /// A rail's wire moves in one of this many steps.
    pub slowness: Vec<usize>,
    far_ends: FarEnds,
    credit_line: (mpsc::Sender<Credit>, mpsc::Receiver<Credit>),
    to_sender: VecDeque<ToSender>,
    /// The credit that the sender has got.
    pub credit: u64,
    pub steps: usize,
    /// A path fails at this step, and besides in one of `fails_one_in` steps while `failures_left`.
    pub fails_at: Option<usize>,
    pub fails_one_in: usize,
    pub failures_left: usize,
    pub receipts: usize,
    /// Until this time the receiver's process is stopped.
    pub stopped_until: Duration,
    last_tick: Duration,
}

impl World {
    pub fn new(mut dice: Dice, rails: usize) -> Self {
        let is_relaxed = dice.below(2) == 0;
        let shared = Rc::new(Shared { carried: RefCell::new(vec![0; rails]), ..Shared::default() });
        let standby = (0..rails).map(|rail| rail > 0 && dice.below(5) == 0).collect::<Vec<_>>();
        Self {
            striped: Striped::new(striped_capabilities(!is_relaxed), standby, shared.clone()),
            receiver: Receiver::new(),
            shared,
            is_relaxed,
            wires: vec![None; rails],
            slowness: (0..rails).map(|_| 1 << dice.below(3)).collect(),
            far_ends: FarEnds::default(),
            credit_line: mpsc::channel(),
            to_sender: VecDeque::new(),
            credit: 0,
            steps: 0,
            fails_at: None,
            fails_one_in: 0,
            failures_left: 0,
            receipts: 0,
            stopped_until: Duration::ZERO,
            last_tick: Duration::ZERO,
            dice,
        }
    }

    pub fn open(&mut self, rail: usize) {
        let wire = Wire::new(self.is_relaxed, [1, 3, 64][self.dice.below(3)]);
        let (near_tally, far_tally) = (wire.near_tally.clone(), wire.far_tally.clone());
        let wire = Rc::new(RefCell::new(wire));
        self.far_ends.add(rail, Box::new(CreditLine(rail, self.credit_line.0.clone())), far_tally);
        self.striped.add_path(rail, ModelPath(wire.clone()), near_tally);
        self.wires[rail] = Some(wire);
        self.striped.advance();
    }

    /// Lets one thing happen. The sender gets only the calls that a node makes while its poster is elsewhere.
    pub fn step(&mut self) {
        self.steps += 1;
        assert!(self.steps < 2_000_000, "it hangs");
        let now = self.shared.now.get() + Duration::from_micros(self.dice.below(2000) as u64);
        self.shared.now.set(now);
        let rail = self.dice.below(self.wires.len());
        if self.fails_at == Some(self.steps) || self.failures_left > 0 && self.dice.below(self.fails_one_in) == 0 {
            self.failures_left = self.failures_left.saturating_sub(1);
            self.fail(rail);
        }
        if now - self.last_tick >= TICK {
            self.striped.tick(now - std::mem::replace(&mut self.last_tick, now));
        }
        match self.dice.below(16) {
            _ if now < self.stopped_until => {}
            0 => self.serve_receiver(),
            1 => self.serve_sender(),
            2 if self.striped.is_vacant(rail) && self.dice.below(4) == 0 => self.open(rail),
            3 if self.receiver.owed > 0 => self.return_credit(),
            _ if self.dice.below(self.slowness[rail]) == 0 => self.move_wire(rail),
            _ => {}
        }
    }

    fn fail(&mut self, rail: usize) {
        let Some(wire) = &self.wires[rail] else { return };
        match self.dice.below(5) {
            // Word of a link that is down, though the path may still be delivering.
            0 => {
                self.striped.fail_path(rail, "it went down");
                self.striped.advance();
            }
            1 => wire.borrow_mut().is_broken = true,
            2 => wire.borrow_mut().is_cut = [true; 2],
            way => wire.borrow_mut().is_cut[way - 3] = true,
        }
    }

    fn move_wire(&mut self, rail: usize) {
        let Some(wire) = &self.wires[rail] else { return };
        let arrived = wire.borrow_mut().step(&mut self.dice, &mut self.receiver);
        self.credit += arrived.unwrap_or(0);
        if arrived.is_some() && self.striped.has_unsent() {
            self.striped.advance();
        }
    }

    fn return_credit(&mut self) {
        let amount = std::mem::take(&mut self.receiver.owed);
        if !self.far_ends.send_credit(0, amount) {
            self.to_sender.push_back(ToSender::Credit(amount));
        }
        for (rail, amount) in self.credit_line.1.try_iter() {
            self.wires[rail].as_ref().unwrap().borrow_mut().send_credit(amount);
        }
    }

    fn serve_receiver(&mut self) {
        let message = self.shared.to_receiver.borrow_mut().pop_front();
        match message {
            Some(ToReceiver::Echo) => self.to_sender.push_back(ToSender::Echoed),
            Some(ToReceiver::Stop(rail)) => {
                // Dropping an endpoint lets land what has arrived.
                let wire = &mut *self.wires[rail].as_ref().unwrap().borrow_mut();
                (0..self.dice.below(4)).for_each(|_| wire.execute(&mut self.receiver));
                wire.place_all(&mut self.receiver);
                wire.far_is_gone = true;
                self.to_sender.push_back(ToSender::Stopped(rail, self.far_ends.stop(rail).unwrap()));
            }
            None => {}
        }
    }

    fn serve_sender(&mut self) {
        if let Some(rail) = self.shared.failed.borrow_mut().pop() {
            self.striped.stop_near_end(rail);
            return self.shared.to_receiver.borrow_mut().push_back(ToReceiver::Stop(rail));
        }
        match self.to_sender.pop_front() {
            Some(ToSender::Echoed) => self.shared.echoes[1].set(self.shared.echoes[1].get() + 1),
            Some(ToSender::Credit(amount)) => self.credit += amount,
            Some(ToSender::Stopped(rail, receipt)) => {
                self.receipts += 1;
                self.credit += self.striped.on_receipt(rail, receipt).unwrap().credit;
                self.striped.advance();
            }
            None => {}
        }
    }
}
