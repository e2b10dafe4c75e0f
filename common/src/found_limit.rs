use std::fmt;

use serde::{Deserialize, Serialize};

/// What a provider or service has been found to allow, whether it said so or showed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct FoundLimit {
    /// Calls in flight.
    pub at_once: Option<u64>,
    pub rpm: Option<u64>,
    pub tpm: Option<u64>,
}

impl FoundLimit {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for FoundLimit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parts = [(self.at_once, "calls at once"), (self.rpm, "requests a minute"), (self.tpm, "tokens a minute")];
        let known = parts.into_iter().filter_map(|(limit, unit)| Some(format!("{} {unit}", limit?)));
        f.write_str(&Vec::from_iter(known).join(", "))
    }
}
