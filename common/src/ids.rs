//! Identifiers. Those that fence a hand-over are random rather than counted, because Redis can lose its last second
//! of writes and would then hand out the same count twice.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

macro_rules! hex_id {
    ($(#[$doc:meta])* $name:ident($int:ident)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name($int);

        impl $name {
            pub fn random() -> Self {
                Self(fastrand::$int(..))
            }

            pub fn hex(self) -> Hex<{ $int::BITS as usize / 4 }> {
                Hex::of(&self.0.to_be_bytes())
            }
        }

        impl From<$name> for $int {
            fn from(id: $name) -> Self {
                id.0
            }
        }

        impl From<$int> for $name {
            fn from(number: $int) -> Self {
                Self(number)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(self.hex().as_str())
            }
        }

        impl FromStr for $name {
            type Err = std::num::ParseIntError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                $int::from_str_radix(text, 16).map(Self)
            }
        }

        impl Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(self.hex().as_str())
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <&str>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

hex_id! {
    /// Names a run's data. A run that is deleted and submitted again keeps its [`RunId`] but gets a new key.
    RunKey(u64)
}
hex_id! {
    /// One admission of one item. Only its owner can report the result. A leader counts them up, within its series.
    Token(u64)
}
hex_id! {
    /// The first half of a leader's epoch, with which each of its tokens begins.
    Series(u32)
}
hex_id! {
    /// The AMQP queue of one worker, for as long as it stays subscribed.
    MailboxId(u64)
}
hex_id! {
    /// A worker for the length of one lease. A worker whose lease lapses comes back under a new id.
    WorkerId(u64)
}
hex_id! {
    /// An orchestrator process, over all of its sessions as leader.
    CandidateId(u64)
}
hex_id! {
    /// One session of one leader. Every write of a leader is checked against it.
    Epoch(u64)
}
hex_id! {
    /// The first 128 bits of a BLAKE3 hash.
    Digest(u128)
}

hex_id! {
    /// Stands for the settings, other than its model or version, that decide what a provider, a service or a handler
    /// answers.
    Fingerprint(u64)
}

hex_id! {
    /// One answer that was paid for. Its copies in later runs have the same id.
    AnswerId(u64)
}
hex_id! {
    /// A hash of a row's fields, by which it is known in another file.
    RowContent(u64)
}

impl Epoch {
    pub fn series(self) -> Series {
        Series((self.0 >> u32::BITS) as u32)
    }
}

impl Token {
    pub fn new(series: Series, number: u32) -> Self {
        Self(u64::from(series.0) << u32::BITS | u64::from(number))
    }

    pub fn series(self) -> Series {
        Series((self.0 >> u32::BITS) as u32)
    }

    /// Whether the same leader gave it out, and no later than `other`.
    pub fn is_up_to(self, other: Self) -> bool {
        self.series() == other.series() && self <= other
    }
}

impl AnswerId {
    pub fn of(run: RunKey, path: &Path, action: Digest) -> Self {
        Self(Digest::of(format!("{run} {path} {action}").as_bytes()).prefix())
    }
}

impl From<blake3::Hash> for Fingerprint {
    fn from(hash: blake3::Hash) -> Self {
        Self(u64::from_be_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes")))
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        blake3::hash(bytes).into()
    }

    pub fn prefix(self) -> u64 {
        (self.0 >> 64) as u64
    }
}

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        Self(u128::from_be_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes")))
    }
}

/// An id as text, on the stack: several are written for every item.
pub struct Hex<const DIGITS: usize>([u8; DIGITS]);

impl<const DIGITS: usize> Hex<DIGITS> {
    fn of(bytes: &[u8]) -> Self {
        let mut digits = [0; DIGITS];
        hex::encode_to_slice(bytes, &mut digits).expect("two digits a byte");
        Self(digits)
    }

    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0).expect("hex digits are ASCII")
    }
}

/// The name by which users know a run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(value_type = String)]
pub struct RunId(Arc<str>);

impl RunId {
    pub fn random() -> Self {
        Self(RunKey::random().hex().as_str()[..12].into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<Digest> for RunId {
    fn from(digest: Digest) -> Self {
        Self(digest.hex().as_str().into())
    }
}

impl FromStr for RunId {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        check_name(text).map(|()| Self(text.into()))
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("use 1 to 100 letters, digits, `_`, `-`, `.` or `:`, starting with a letter, a digit or `_`")]
pub struct InvalidName;

/// Checks a name that becomes part of a file name, a Redis key or a queue name.
pub fn check_name(name: &str) -> Result<(), InvalidName> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let valid = name.len() <= 100 && name.starts_with(is_word) && name.chars().all(|c| is_word(c) || "-.:".contains(c));
    valid.then_some(()).ok_or(InvalidName)
}

/// A place in a run's plan, such as `answers[1]`, `enrich.summary` or, in a batch, `[17].summary`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(value_type = String)]
pub struct Path(Arc<str>);

impl Path {
    pub fn step(&self, name: &str) -> Self {
        let dot = if self.0.is_empty() { "" } else { "." };
        Self([&self.0, dot, name].concat().into())
    }

    pub fn element(&self, index: usize) -> Self {
        Self([&self.0, "[", itoa::Buffer::new().format(index), "]"].concat().into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is `outer`, or inside it.
    pub fn is_under(&self, outer: &Self) -> bool {
        self.0
            .strip_prefix(&*outer.0)
            .is_some_and(|rest| outer.0.is_empty() || rest.is_empty() || rest.starts_with(['.', '[']))
    }

    pub fn without_indices(&self) -> String {
        let names = String::from_iter(self.0.split(['[', ']']).step_by(2));
        names.trim_start_matches('.').into()
    }

    pub fn indices(&self) -> Vec<usize> {
        self.0.split(['[', ']']).skip(1).step_by(2).filter_map(|index| index.parse().ok()).collect()
    }

    /// The row of a batch that it is in.
    pub fn row(&self) -> Option<usize> {
        self.0.strip_prefix('[')?.split_once(']')?.0.parse().ok()
    }

    /// The row of a batch that it is in, if any, and the rest of it.
    pub fn split_row(&self) -> (Option<usize>, Self) {
        match self.0.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((row, rest)) => (row.parse().ok(), rest.trim_start_matches('.').into()),
            None => (None, self.clone()),
        }
    }

    /// Where an earlier attempt of the item here is kept. No item has such a path.
    pub fn of_attempt(&self, label: impl fmt::Display) -> Self {
        Self(format!("{self}#{label}").into())
    }

    /// Undoes [`of_attempt`](Self::of_attempt).
    pub fn of_item(self) -> Self {
        self.0.split_once('#').map_or(self.clone(), |(item, _)| item.into())
    }
}

impl From<&str> for Path {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}
