//! The admissions of one commit are stored as one value, since Redis spends more on a field than on its bytes.
//!
//! A cohort stays until the last of its admissions is closed. Of those in it, the open ones are those that are still
//! among the owners, or whose report is still in the inbox.

use std::sync::Arc;

use fanfold_common::ids::{RunKey, Token};
use fanfold_common::records::Admission;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::Value;

use crate::decode;

/// A cohort is stored under its first token. Of an admission that a later version wrote, only the run is read.
pub fn read_cohort(stored: &[u8]) -> Vec<(Token, Result<Admission, RunKey>)> {
    let read = |(token, member): (Token, Value)| match Admission::deserialize(&member) {
        Ok(admission) => Some((token, Ok(admission))),
        Err(_) => Some((token, Err(RunKey::deserialize(&member["slot"]["run"]).ok()?))),
    };
    decode::<Vec<_>>(stored).unwrap_or_default().into_iter().filter_map(read).collect()
}

/// The cohort of each open admission.
#[derive(Default)]
pub struct Cohorts(FxHashMap<Token, Arc<Token>>);

impl Cohorts {
    pub fn open(&mut self, cohort: Token, members: impl Iterator<Item = Token>) {
        let cohort = Arc::new(cohort);
        self.0.extend(members.map(|token| (token, cohort.clone())));
    }

    /// Returns the cohorts that have no open admission left.
    pub fn close(&mut self, tokens: &[Token]) -> Vec<Token> {
        tokens.iter().filter_map(|token| Arc::into_inner(self.0.remove(token)?)).collect()
    }
}
