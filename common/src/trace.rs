//! A run's trace and root span are derived from its key, so that every process and every leader adds to the same trace
//! without storing anything.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use crate::ids::{Digest, RunKey};

/// A span's place in a trace. As text it is a W3C `traceparent`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TraceParent {
    pub trace: u128,
    pub span: u64,
}

impl TraceParent {
    pub fn of_run(run: RunKey) -> Self {
        Self { trace: Digest::of(run.hex().as_str().as_bytes()).into(), span: run.into() }
    }

    pub fn child(self) -> Self {
        Self { span: fastrand::u64(1..), ..self }
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-01", self.trace, self.span)
    }
}

impl FromStr for TraceParent {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        let part = |at| text.split('-').nth(at).unwrap_or_default();
        Ok(Self { trace: u128::from_str_radix(part(1), 16)?, span: u64::from_str_radix(part(2), 16)? })
    }
}
