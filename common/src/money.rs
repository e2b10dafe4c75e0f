//! What calls to a model use and cost.

use std::fmt;
use std::ops::{AddAssign, SubAssign};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const NANOS_PER_DOLLAR: f64 = 1e9;

/// Billionths of a US dollar, so that sums are exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Money(u64);

impl Money {
    pub const ZERO: Self = Self(0);

    pub fn from_dollars(dollars: f64) -> Self {
        Self((dollars * NANOS_PER_DOLLAR).round() as u64)
    }

    pub fn dollars(self) -> f64 {
        self.0 as f64 / NANOS_PER_DOLLAR
    }
}

impl std::ops::Add for Money {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Money {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Money {
    fn sub_assign(&mut self, other: Self) {
        self.0 = self.0.saturating_sub(other.0);
    }
}

impl FromStr for Money {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim_start_matches('$').parse::<f64>().unwrap_or(f64::NAN).try_into()
    }
}

impl TryFrom<f64> for Money {
    type Error = &'static str;

    fn try_from(dollars: f64) -> Result<Self, Self::Error> {
        (0.0..1e9).contains(&dollars).then(|| Self::from_dollars(dollars)).ok_or("give US dollars, such as 2.50")
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let decimals = if self.0 == 0 { 2 } else { (1 - self.dollars().log10().floor() as i32).max(2) };
        write!(f, "${:.*}", decimals as usize, self.dollars())
    }
}

/// US dollars for a million tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub output: f64,
}

/// What a worker reports of a call to a model. The leader puts a price on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tokens {
    pub input_tokens: u64,
    pub output_tokens: u64,
}

impl Tokens {
    pub fn at(self, price: Option<Price>) -> Usage {
        Usage::at(price, self.input_tokens, self.output_tokens)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cost: Money,
}

impl Usage {
    pub fn at(price: Option<Price>, input_tokens: u64, output_tokens: u64) -> Self {
        let dollars =
            price.map_or(0.0, |price| (price.input * input_tokens as f64 + price.output * output_tokens as f64) / 1e6);
        Self { input_tokens, output_tokens, cost: Money::from_dollars(dollars) }
    }

    pub fn tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.cost += other.cost;
    }
}

/// What a provider's answers in one run were billed beyond their `max_tokens`, as some models' thinking is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overruns {
    pub answers: u64,
    pub most_tokens: u64,
}

impl Overruns {
    /// The largest thinking budget of a Gemini model.
    const LONGEST_THINKING: u64 = 32_768;

    pub fn add_answer(&mut self, tokens_beyond: u64) {
        *self = Self { answers: self.answers + 1, most_tokens: self.most_tokens.max(tokens_beyond) };
    }

    /// The tokens to allow for an answer that thinks more than any before it. After n answers, about one in n + 1 does.
    pub fn margin(self) -> u64 {
        Self::LONGEST_THINKING / (self.answers + 1)
    }
}
