//! The admissions of one commit are stored as one value, since Redis spends more on a field than on its bytes.
//!
//! A cohort stays until the last of its admissions is closed. Of those in it, the open ones are those that are still
//! among the holders, or whose landing is still in the inbox.

use std::sync::Arc;

use fanfold_common::ids::Token;
use fanfold_common::records::Admission;
use rustc_hash::FxHashMap;

/// It is stored under its first token.
pub type Cohort = Vec<(Token, Admission)>;

/// The cohort of each open admission.
#[derive(Default)]
pub struct Cohorts(FxHashMap<Token, Arc<Token>>);

impl Cohorts {
    pub fn open(&mut self, cohort: Token, members: &[(Token, Admission)]) {
        let cohort = Arc::new(cohort);
        self.0.extend(members.iter().map(|(token, _)| (*token, cohort.clone())));
    }

    /// Returns the cohorts that have no open admission left.
    pub fn close(&mut self, tokens: &[Token]) -> Vec<Token> {
        tokens.iter().filter_map(|token| Arc::into_inner(self.0.remove(token)?)).collect()
    }
}
