//! The items that have been sent to workers, from their admission until their report has been seen.

use fanfold_common::ids::{Path, RunKey, Series, Token};
use fanfold_common::records::Admission;
use rustc_hash::FxHashMap;

use super::scheduler::{Call, Grant};
use super::verdict::SUSPECT_LOSSES;
use crate::node::NodeId;

/// A leader starts a new session, and so a new series, well before it has given out every token of this one.
const MOST_TOKENS: u32 = u32::MAX - (1 << 24);

pub struct OpenAdmission {
    pub admission: Admission,
    /// The item that waits for the report, if any does.
    pub(crate) item: Option<NodeId>,
    /// Whether an earlier leader admitted it.
    is_inherited: bool,
    pub(crate) call: Call,
    is_stopping: bool,
}

pub(crate) fn grant_of(admission: &Admission) -> Grant {
    Grant {
        run: admission.slot.run,
        permit: admission.permit.clone(),
        worker: admission.worker,
        line: admission.line,
        is_suspect: admission.attempt.losses >= SUSPECT_LOSSES,
        reserved: admission.reserved.unwrap_or_default(),
    }
}

impl OpenAdmission {
    /// An earlier leader may have asked for it to stop.
    pub(crate) fn may_be_stopping(&self) -> bool {
        self.is_stopping || self.is_inherited
    }

    fn address(&self) -> (RunKey, Path) {
        (self.admission.slot.run, self.admission.slot.path.clone())
    }
}

pub struct Admissions {
    series: Series,
    tokens_given: u32,
    by_token: FxHashMap<Token, OpenAdmission>,
    /// Admissions from an earlier leader or generation. The item at such a path waits for its report rather than
    /// running beside it.
    unassigned: FxHashMap<(RunKey, Path), Token>,
    to_stop: Vec<Token>,
}

impl Admissions {
    pub fn new(series: Series) -> Self {
        Self {
            series,
            tokens_given: 0,
            by_token: Default::default(),
            unassigned: Default::default(),
            to_stop: Vec::new(),
        }
    }

    pub fn new_token(&mut self) -> Token {
        self.tokens_given = self.tokens_given.strict_add(1);
        Token::new(self.series, self.tokens_given)
    }

    pub fn is_low_on_tokens(&self) -> bool {
        self.tokens_given > MOST_TOKENS
    }

    pub fn get(&self, token: Token) -> Option<&OpenAdmission> {
        self.by_token.get(&token)
    }

    /// An admission is inherited if it is opened with no item.
    pub fn open(&mut self, token: Token, admission: Admission, call: Call, item: Option<NodeId>) {
        let open = OpenAdmission { admission, item, call, is_inherited: item.is_none(), is_stopping: false };
        if item.is_none() {
            self.unassigned.insert(open.address(), token);
        }
        self.by_token.entry(token).or_insert(open);
    }

    pub fn close(&mut self, token: Token) -> Option<OpenAdmission> {
        let open = self.by_token.remove(&token)?;
        if open.item.is_none() {
            self.unassigned.remove(&open.address());
        }
        Some(open)
    }

    pub fn is_unassigned(&self, run: RunKey, path: &Path) -> bool {
        !self.unassigned.is_empty() && self.unassigned.contains_key(&(run, path.clone()))
    }

    /// Gives the unassigned admission at this path, if there is one, to the item that now stands there.
    pub fn assign(&mut self, run: RunKey, path: &Path, item: NodeId) -> Option<(Token, &Admission)> {
        if self.unassigned.is_empty() {
            return None;
        }
        let token = self.unassigned.remove(&(run, path.clone()))?;
        let open = self.by_token.get_mut(&token)?;
        open.item = Some(item);
        Some((token, &open.admission))
    }

    /// Leaves a run's admissions with no item, because its items are being forgotten.
    pub fn unassign(&mut self, run: RunKey) {
        for (token, open) in self.by_token.iter_mut().filter(|(_, open)| open.admission.slot.run == run) {
            open.item = None;
            self.unassigned.insert(open.address(), *token);
        }
    }

    pub fn stop(&mut self, token: Token) {
        if self.by_token.get_mut(&token).is_some_and(|open| !std::mem::replace(&mut open.is_stopping, true)) {
            self.to_stop.push(token);
        }
    }

    pub fn stop_runs(&mut self, is_unwanted: impl Fn(RunKey) -> bool) {
        let unwanted = self.by_token.iter().filter(|(_, open)| is_unwanted(open.admission.slot.run));
        Vec::from_iter(unwanted.map(|(token, _)| *token)).into_iter().for_each(|token| self.stop(token));
    }

    pub fn take_stops(&mut self) -> Vec<Token> {
        self.to_stop.drain(..).filter(|token| self.by_token.contains_key(token)).collect()
    }
}
