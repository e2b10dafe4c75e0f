//! Which messages a session may still run. A worker does not ask the store whether an item may start, so this is what
//! keeps a late or repeated message from running an item whose permit has gone to another.

use std::time::Duration;

use fanfold_common::ids::{Series, Token};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::time::Instant;

use crate::fence::Fence;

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
    given_up: FxHashSet<Token>,
}

impl Arrivals {
    pub fn is_from_the_leader(&self, token: Token) -> bool {
        self.leader == Some(token.series())
    }

    pub fn knows_the_leader_of(&self, token: Token) -> bool {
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
        !(self.given_up.remove(&token) && Fence::GivenUp.stands())
    }

    /// Refuses a token's message from now on.
    pub fn give_up(&mut self, token: Token) {
        if self.is_from_the_leader(token) {
            self.given_up.insert(token);
        } else {
            self.former_leaders.insert(token.series());
        }
    }

    /// Takes the tokens that the store lists and the worker does not hold. Gives up and returns those whose messages
    /// would be refused, or are still missing after nothing at all has come for `patience`.
    pub fn give_up_lost(&mut self, missing: Vec<Token>, patience: Duration) -> Vec<Token> {
        let now = Instant::now();
        let expected = std::mem::take(&mut self.expected);
        let mut lost = Vec::new();
        for token in missing {
            let since = expected.get(&token).copied().unwrap_or(now);
            let quiet_since = self.latest.map_or(since, |(_, at)| at.max(since));
            if !self.is_from_the_leader(token) || self.is_overtaken(token) || now - quiet_since >= patience {
                self.give_up(token);
                lost.push(token);
            } else {
                self.expected.insert(token, since);
            }
        }
        if let Some((latest, _)) = self.latest {
            self.given_up.retain(|token| *token > latest);
        }
        lost
    }

    fn is_overtaken(&self, token: Token) -> bool {
        self.latest.is_some_and(|(latest, _)| token <= latest)
    }
}
