//! Which messages a session may still run. A worker does not ask the store whether an item may start, so this is what
//! keeps a late or repeated message from running an item whose permit has gone to another.

use std::time::Duration;

use fanfold_common::ids::{Series, Token};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::time::Instant;

use crate::fence::Fence;

/// How many times as long a message is waited for, once one has come late.
const SLOW_BROKER_PATIENCE: u32 = 8;

#[derive(Default)]
pub struct Arrivals {
    /// The leader that the latest heartbeat showed.
    leader: Option<Series>,
    former_leaders: FxHashSet<Series>,
    /// The latest token to arrive from the leader, and when. A leader's messages come in the order of their tokens.
    latest: Option<(Token, Instant)>,
    /// Tokens that the store lists and whose messages are still expected, and since when.
    expected: FxHashMap<Token, Instant>,
    /// Tokens that were handed back before their messages came.
    given_up: FxHashMap<Token, GivenUp>,
    /// When a message that was thought lost last came after all. Giving up as soon again would only add to the load on
    /// a broker that is slow.
    last_late: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum GivenUp {
    Lost,
    Unwanted,
}

impl Arrivals {
    pub fn is_from_the_leader(&self, token: Token) -> bool {
        self.leader == Some(token.series())
    }

    /// False for a leader that no heartbeat has shown, which may be a new one.
    pub fn can_judge(&self, token: Token) -> bool {
        self.is_from_the_leader(token) || self.former_leaders.contains(&token.series())
    }

    /// Returns false if a former leader is back, as it can seem to be after the store has lost writes or failed over.
    /// Only a new session can then tell its messages apart.
    pub fn follow(&mut self, leader: Option<Series>) -> bool {
        if self.leader != leader {
            self.former_leaders.extend(std::mem::replace(&mut self.leader, leader));
            self.latest = None;
            self.given_up.clear();
        }
        leader.is_none_or(|leader| !self.former_leaders.contains(&leader))
    }

    /// Whether to run a message that has just come. A token is accepted at most once.
    pub fn accept(&mut self, token: Token) -> bool {
        if !self.is_from_the_leader(token) {
            self.former_leaders.insert(token.series());
            return !Fence::Leader.stands();
        }
        if self.is_overtaken(token) {
            return !Fence::Order.stands();
        }
        self.latest = Some((token, Instant::now()));
        let given_up = self.given_up.remove(&token);
        if given_up == Some(GivenUp::Lost) {
            self.last_late = Some(Instant::now());
        }
        given_up.is_none() || !Fence::GivenUp.stands()
    }

    /// Refuses a token's message from now on.
    pub fn give_up(&mut self, token: Token, why: GivenUp) {
        if self.is_from_the_leader(token) {
            self.given_up.insert(token, why);
        } else {
            self.former_leaders.insert(token.series());
        }
    }

    /// Takes the tokens that the store lists and the worker does not hold. Gives up and returns those whose messages
    /// would be refused, or are still missing after nothing at all has come for `patience`.
    pub fn give_up_lost(&mut self, missing: Vec<Token>, patience: Duration) -> Vec<Token> {
        let now = Instant::now();
        let slow_patience = SLOW_BROKER_PATIENCE * patience;
        let patience =
            if self.last_late.is_some_and(|at| now - at < 2 * slow_patience) { slow_patience } else { patience };
        let expected = std::mem::take(&mut self.expected);
        let mut lost = Vec::new();
        for token in missing {
            let since = expected.get(&token).copied().unwrap_or(now);
            let quiet_since = self.latest.map_or(since, |(_, at)| at.max(since));
            if !self.is_from_the_leader(token) || self.is_overtaken(token) || now - quiet_since >= patience {
                self.give_up(token, GivenUp::Lost);
                lost.push(token);
            } else {
                self.expected.insert(token, since);
            }
        }
        if let Some((latest, _)) = self.latest {
            self.given_up.retain(|token, _| *token > latest);
        }
        lost
    }

    fn is_overtaken(&self, token: Token) -> bool {
        self.latest.is_some_and(|(latest, _)| token <= latest)
    }
}
