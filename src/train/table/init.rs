//! Initial values. Each is a function of the seed, the key and the index, so no shard needs a generator's state.
//!
//! A checkpoint relies on these functions for the rows that it does not hold, so they never change.

use serde::{Deserialize, Serialize};

use super::choice::{choose, unknown};
use super::value::{Value, mix};
use crate::{Error, Result};

const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// What a table's values start as.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant says what its fields mean")]
pub enum Init {
    /// This one value.
    Assign(f64),
    /// Uniform between `min` and `max`.
    Uniform { min: f64, max: f64 },
    /// Normal, with mean `mu` and standard deviation `sigma`.
    Gaussian { mu: f64, sigma: f64 },
}

impl Init {
    /// The kind of this name, with its standard parameters.
    pub(crate) fn named(name: &str) -> Result<Self> {
        let all = [Self::Assign(0.0), Self::Uniform { min: 0.0, max: 1.0 }, Self::Gaussian { mu: 0.0, sigma: 1.0 }];
        choose("init", name, &all, Self::name)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Assign(_) => "assign",
            Self::Uniform { .. } => "uniform",
            Self::Gaussian { .. } => "gaussian",
        }
    }

    pub(super) fn parameters(&mut self) -> Vec<(&'static str, &mut f64)> {
        match self {
            Self::Assign(value) => vec![("assigned_value", value)],
            Self::Uniform { min, max } => vec![("min", min), ("max", max)],
            Self::Gaussian { mu, sigma } => vec![("mu", mu), ("sigma", sigma)],
        }
    }

    #[cfg_attr(not(feature = "ffi"), allow(dead_code))]
    pub(crate) fn parameter(&mut self, option: &str) -> Result<&mut f64> {
        let what = format!("option of a table with init {:?}", self.name());
        let own: Vec<_> = self.parameters().into_iter().map(|(name, _)| name).collect();
        let found = self.parameters().into_iter().find_map(|(name, value)| (name == option).then_some(value));
        let general = ["solver", "mode", "init", "seed", "servers", "workers"];
        found.ok_or_else(|| unknown(&what, option, general.into_iter().chain(own)))
    }

    pub(super) fn check(mut self) -> Result<()> {
        if let Some((name, value)) = self.parameters().into_iter().find(|(_, value)| !value.is_finite()) {
            return Err(Error::InvalidArgument(format!("{name} must be finite, not {value}")));
        }
        Err(Error::InvalidArgument(match self {
            Self::Uniform { min, max } if min > max => format!("min ({min}) is above max ({max})"),
            Self::Gaussian { sigma, .. } if sigma < 0.0 => format!("sigma must not be negative, but is {sigma}"),
            _ => return Ok(()),
        }))
    }

    /// Fills `values` with those of row `key`, from index `start` on.
    pub(super) fn fill<T: Value>(self, seed: u64, key: u64, start: usize, values: &mut [T]) {
        let stream = mix(mix(seed.wrapping_add(GOLDEN)) ^ key);
        let unit = |index: usize| {
            let bits = mix(stream.wrapping_add((index as u64 + 1).wrapping_mul(GOLDEN)));
            (bits >> 11) as f64 / (1u64 << 53) as f64
        };
        match self {
            Self::Assign(value) => values.fill(T::narrow(value)),
            Self::Uniform { min, max } => {
                for (index, value) in (start..).zip(values) {
                    *value = T::narrow(min + (max - min) * unit(index));
                }
            }
            Self::Gaussian { mu, sigma } => {
                // Box and Muller's method gives the values at an even index and the next together.
                let mut pair = [0.0; 2];
                for (index, value) in (start..).zip(values) {
                    if index == start || index % 2 == 0 {
                        let radius = (-2.0 * (1.0 - unit(index & !1)).ln()).sqrt();
                        let (sin, cos) = (std::f64::consts::TAU * unit(index | 1)).sin_cos();
                        pair = [radius * cos, radius * sin];
                    }
                    *value = T::narrow(mu + sigma * pair[index % 2]);
                }
            }
        }
    }
}
