//! The solvers and their options. The arithmetic, names and defaults are those of `torch.optim`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::choice::{choose, unknown};
use super::value::Value;
use crate::{Error, Result};

/// What an add does to a table's values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Solver {
    /// Adds the gradient.
    Sum,
    /// Adds the gradient divided by the number of workers.
    Avg,
    /// Gradient descent. Options: `lr`, `weight_decay`.
    Sgd,
    /// Gradient descent with momentum. Options: `lr`, `weight_decay`, `momentum`, `dampening`, `nesterov`.
    Momentum,
    /// Adagrad. Options: `lr`, `weight_decay`, `lr_decay`, `eps`.
    Adagrad,
    /// Adam. Options: `lr`, `weight_decay`, `beta1`, `beta2`, `eps`.
    Adam,
}

impl Solver {
    /// Every solver.
    pub const ALL: &[Self] = &[Self::Sum, Self::Avg, Self::Sgd, Self::Momentum, Self::Adagrad, Self::Adam];

    /// Its name in Python and in checkpoints.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Avg => "avg",
            Self::Sgd => "sgd",
            Self::Momentum => "momentum",
            Self::Adagrad => "adagrad",
            Self::Adam => "adam",
        }
    }

    /// The names of what it keeps for each value.
    pub(super) fn state(self) -> &'static [&'static str] {
        match self {
            Self::Sum | Self::Avg | Self::Sgd => &[],
            Self::Momentum => &["momentum_buffer"],
            Self::Adagrad => &["sum"],
            Self::Adam => &["exp_avg", "exp_avg_sq"],
        }
    }

    fn defaults(self) -> &'static [(&'static str, f64)] {
        const DECAY: (&str, f64) = ("weight_decay", 0.0);
        match self {
            Self::Sum | Self::Avg => &[],
            Self::Sgd => &[("lr", 1e-3), DECAY],
            Self::Momentum => &[("lr", 1e-3), DECAY, ("momentum", 0.9), ("dampening", 0.0), ("nesterov", 0.0)],
            Self::Adagrad => &[("lr", 1e-2), DECAY, ("lr_decay", 0.0), ("eps", 1e-10)],
            Self::Adam => &[("lr", 1e-3), DECAY, ("beta1", 0.9), ("beta2", 0.999), ("eps", 1e-8)],
        }
    }

    pub(crate) fn unknown_option(self, option: &str) -> Error {
        unknown(&format!("option of solver {:?}", self.name()), option, self.defaults().iter().map(|(name, _)| *name))
    }

    /// Checks the options of an add and fills in the rest.
    pub(super) fn rule(self, step: &Step, workers: usize) -> Result<Rule> {
        let mut options = [0.0; 5];
        for (option, &(_, default)) in options.iter_mut().zip(self.defaults()) {
            *option = default;
        }
        for (name, value) in Step::NAMES.iter().zip(step.0).filter_map(|(&name, value)| Some((name, value?))) {
            let place = self.defaults().iter().position(|(known, _)| *known == name);
            options[place.ok_or_else(|| self.unknown_option(name))?] = value;
            let (limit, range) = if name.starts_with("beta") { (1.0, "below 1") } else { (f64::INFINITY, "finite") };
            if !(0.0..limit).contains(&value) {
                return Err(Error::InvalidArgument(format!("{name} must be at least 0 and {range}, not {value}")));
            }
        }
        Ok(Rule { solver: self, options, workers: workers as f64 })
    }
}

impl fmt::Display for Solver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Solver {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        choose("solver", text, Self::ALL, Self::name)
    }
}

/// The solver's options for one add, as in `Step::new().lr(0.1)`. One that the solver does not take is an error.
#[derive(Clone, Copy, Default, PartialEq)]
#[must_use]
pub struct Step([Option<f64>; 9]);

macro_rules! step_options {
    ($($(#[$doc:meta])* $index:literal $name:ident: $type:ty;)*) => {
        impl Step {
            const NAMES: [&str; 9] = [$(stringify!($name)),*];
            $($(#[$doc])*
            pub fn $name(mut self, $name: $type) -> Self {
                self.0[$index] = Some($name.into());
                self
            })*
        }
    };
}

step_options! {
    /// The learning rate. Default: 0.001, and 0.01 for Adagrad.
    0 lr: f64;
    /// Adds this times the value to its gradient. Default: 0.
    1 weight_decay: f64;
    /// The share of the momentum that a step keeps. Default: 0.9.
    2 momentum: f64;
    /// The share of the gradient that is kept out of the momentum. Default: 0.
    3 dampening: f64;
    /// Nesterov's momentum. Default: off.
    4 nesterov: bool;
    /// Divides the rate by 1 plus this times the steps taken. Default: 0.
    5 lr_decay: f64;
    /// The decay of the mean gradient. Default: 0.9.
    6 beta1: f64;
    /// The decay of the mean square. Default: 0.999.
    7 beta2: f64;
    /// Added to the divisor. Default: 1e-8, and 1e-10 for Adagrad.
    8 eps: f64;
}

impl Step {
    /// The solver's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The option of this name, if any solver has it.
    #[cfg_attr(not(feature = "ffi"), allow(dead_code))]
    pub(crate) fn option(&mut self, option: &str) -> Option<&mut Option<f64>> {
        Self::NAMES.iter().position(|&name| name == option).map(|place| &mut self.0[place])
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(Self::NAMES.iter().zip(self.0).filter_map(|(name, value)| Some((name, value?)))).finish()
    }
}

/// A solver with all its options, in the order of its defaults.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Rule {
    solver: Solver,
    options: [f64; 5],
    workers: f64,
}

impl Rule {
    /// Takes step number `step`, from 1, of one row. `first` and `second` are its state, where the solver has any.
    #[inline]
    pub fn apply<T: Value>(&self, step: u64, gradient: &[T], values: &mut [T], first: &mut [T], second: &mut [T]) {
        let [lr, decay, ..] = self.options;
        let pairs = values.iter_mut().zip(gradient);
        // Without the test, a value that has overflowed would turn its gradient into a NaN.
        let decayed = |value: T, gradient: T| gradient.widen() + if decay == 0.0 { 0.0 } else { decay * value.widen() };
        let descend = |value: &mut T, by: f64| *value = T::narrow(value.widen() - by);
        match self.solver {
            Solver::Sum => pairs.for_each(|(value, &gradient)| *value = value.plus(gradient)),
            Solver::Avg => pairs.for_each(|(value, gradient)| descend(value, -gradient.widen() / self.workers)),
            Solver::Sgd => pairs.for_each(|(value, &gradient)| descend(value, lr * decayed(*value, gradient))),
            Solver::Momentum => {
                let [.., momentum, dampening, nesterov] = self.options;
                let share = if step == 1 || momentum == 0.0 { 1.0 } else { 1.0 - dampening };
                for ((value, &gradient), buffer) in pairs.zip(first) {
                    let gradient = decayed(*value, gradient);
                    let velocity = momentum * buffer.widen() + share * gradient;
                    *buffer = T::narrow(velocity);
                    descend(value, lr * if nesterov == 0.0 { velocity } else { gradient + momentum * velocity });
                }
            }
            Solver::Adagrad => {
                let [_, _, lr_decay, eps, _] = self.options;
                let rate = lr / (1.0 + (step - 1) as f64 * lr_decay);
                for ((value, &gradient), sum) in pairs.zip(first) {
                    let gradient = decayed(*value, gradient);
                    let squares = sum.widen() + gradient * gradient;
                    *sum = T::narrow(squares);
                    descend(value, rate * gradient / (squares.sqrt() + eps));
                }
            }
            Solver::Adam => {
                let [.., beta1, beta2, eps] = self.options;
                let rate = lr / (1.0 - beta1.powf(step as f64));
                let unbias = (1.0 - beta2.powf(step as f64)).sqrt().recip();
                for (((value, &gradient), exp_avg), exp_avg_sq) in pairs.zip(first).zip(second) {
                    let gradient = decayed(*value, gradient);
                    let mean = beta1 * exp_avg.widen() + (1.0 - beta1) * gradient;
                    let square = beta2 * exp_avg_sq.widen() + (1.0 - beta2) * gradient * gradient;
                    (*exp_avg, *exp_avg_sq) = (T::narrow(mean), T::narrow(square));
                    descend(value, rate * mean / (square.sqrt() * unbias + eps));
                }
            }
        }
    }
}
