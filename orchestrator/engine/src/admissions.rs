//! The items that hold a slot, from their admission until their landing has been seen.

use fanfold_common::ids::{Path, RunKey, Token};
use fanfold_common::records::{Admission, Permit};
use rustc_hash::FxHashMap;

use super::scheduler::Lane;
use super::verdict::SUSPECT_LOSSES;
use crate::node::NodeId;

pub struct Ticket {
    pub admission: Admission,
    /// The item that waits for the landing, if any does.
    pub(crate) item: Option<NodeId>,
    /// Whether an earlier leader admitted it, and so may never have published it.
    pub is_inherited: bool,
    is_stopping: bool,
}

impl Ticket {
    pub(crate) fn lane(&self) -> Lane {
        let Admission { permit: Permit { queue, gates }, attempt, .. } = &self.admission;
        Lane { queue: queue.clone(), gates: gates.clone(), is_suspect: attempt.losses >= SUSPECT_LOSSES }
    }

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
    tickets: FxHashMap<Token, Ticket>,
    /// Admissions from an earlier leader or generation. The item at such a path waits for its landing rather than
    /// running beside it.
    strays: FxHashMap<(RunKey, Path), Token>,
    to_stop: Vec<Token>,
}

impl Admissions {
    pub fn get(&self, token: Token) -> Option<&Ticket> {
        self.tickets.get(&token)
    }

    /// An admission is inherited if it is opened with no item.
    pub fn open(&mut self, token: Token, admission: Admission, item: Option<NodeId>) -> &Ticket {
        let ticket = Ticket { admission, item, is_inherited: item.is_none(), is_stopping: false };
        if item.is_none() {
            self.strays.insert(ticket.address(), token);
        }
        self.tickets.entry(token).or_insert(ticket)
    }

    pub fn close(&mut self, token: Token) -> Option<Ticket> {
        let ticket = self.tickets.remove(&token)?;
        if ticket.item.is_none() {
            self.strays.remove(&ticket.address());
        }
        Some(ticket)
    }

    /// Gives the stray at this path, if there is one, to the item that now stands there.
    pub fn adopt(&mut self, run: RunKey, path: &Path, item: NodeId) -> Option<(Token, &Admission)> {
        if self.strays.is_empty() {
            return None;
        }
        let token = self.strays.remove(&(run, path.clone()))?;
        let ticket = self.tickets.get_mut(&token)?;
        ticket.item = Some(item);
        Some((token, &ticket.admission))
    }

    /// Makes strays of a run's admissions, because its items are being forgotten.
    pub fn orphan(&mut self, run: RunKey) {
        for (token, ticket) in self.tickets.iter_mut().filter(|(_, ticket)| ticket.admission.slot.run == run) {
            ticket.item = None;
            self.strays.insert(ticket.address(), *token);
        }
    }

    pub fn stop(&mut self, token: Token) {
        if self.tickets.get_mut(&token).is_some_and(|ticket| !std::mem::replace(&mut ticket.is_stopping, true)) {
            self.to_stop.push(token);
        }
    }

    pub fn stop_runs(&mut self, is_unwanted: impl Fn(RunKey) -> bool) {
        let unwanted = self.tickets.iter().filter(|(_, ticket)| is_unwanted(ticket.admission.slot.run));
        Vec::from_iter(unwanted.map(|(token, _)| *token)).into_iter().for_each(|token| self.stop(token));
    }

    pub fn take_stops(&mut self) -> Vec<Token> {
        self.to_stop.drain(..).filter(|token| self.tickets.contains_key(token)).collect()
    }
}
