//! The items that have a permit, from their admission until their report has been seen.

use fanfold_common::ids::{Path, RunKey, Token};
use fanfold_common::records::Admission;
use rustc_hash::FxHashMap;

use super::scheduler::{Call, Grant};
use super::verdict::SUSPECT_LOSSES;
use crate::node::NodeId;

pub struct OpenAdmission {
    pub admission: Admission,
    /// The item that waits for the report, if any does.
    pub(crate) item: Option<NodeId>,
    /// Whether an earlier leader admitted it, and so may never have published it.
    pub is_inherited: bool,
    pub(crate) call: Call,
    is_stopping: bool,
}

pub(crate) fn grant_of(admission: &Admission) -> Grant {
    Grant {
        run: admission.slot.run,
        permit: admission.permit.clone(),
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

#[derive(Default)]
pub struct Admissions {
    by_token: FxHashMap<Token, OpenAdmission>,
    /// Admissions from an earlier leader or generation. The item at such a path waits for its report rather than
    /// running beside it.
    unassigned: FxHashMap<(RunKey, Path), Token>,
    to_stop: Vec<Token>,
}

impl Admissions {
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
