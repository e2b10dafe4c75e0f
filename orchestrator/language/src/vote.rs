use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::sync::Arc;

use fanfold_common::failure::{Code, Failure};
use minijinja::value::ValueKind;

use super::data::{self, Missing, Value};
use super::field::{Field, Items, number, typed};
use super::rules::Rules;
use super::template::Names;

#[derive(Debug)]
pub struct Vote {
    pub ballots: Field<Items>,
    pub threshold: Field<Threshold>,
    pub distinct: Option<Field<Arc<str>>>,
    pub rules: Rules,
}

#[derive(Clone, Copy, Debug)]
pub enum Threshold {
    Count(NonZeroUsize),
    Majority,
    All,
}

typed!(
    Threshold,
    "a count from 1 up, `any`, `majority` or `all`",
    { "anyOf": [{ "type": "integer", "minimum": 1 }, { "enum": ["any", "majority", "all"] }] },
    |value| match value.as_str() {
        Some("any") => Some(Threshold::Count(NonZeroUsize::MIN)),
        Some("majority") => Some(Threshold::Majority),
        Some("all") => Some(Threshold::All),
        _ => number(value).map(Threshold::Count),
    }
);

impl Vote {
    pub fn count(&self, scope: &dyn Names) -> Result<Value, Failure> {
        let ballots = self.ballots.get(scope)?;
        let distinct = Field::optional(&self.distinct, scope)?;
        let failed = if self.rules == Rules::Current { ballots.missing() } else { Missing::default() };
        let total = ballots.as_slice().len() + failed.count;
        let mut flags = 0;
        let mut clear = 0;
        let mut missing = failed.count;
        let mut findings = HashSet::new();
        let mut reasons = Vec::new();
        for (position, ballot) in ballots.as_slice().iter().enumerate() {
            let field = |name: &str| data::as_object(ballot)?.get(name).filter(|value| !value.is_none());
            match field("flagged").unwrap_or(ballot) {
                _ if ballot.is_none() => missing += 1,
                verdict if verdict.kind() != ValueKind::Bool => {
                    let expected = "a boolean, an object with a boolean `flagged`, or null";
                    return Err(Failure::new(Code::InvalidBallot, format!("ballot {position} must be {expected}")));
                }
                verdict if verdict.is_true() => {
                    let finding = distinct.as_deref().and_then(field);
                    flags += usize::from(finding.is_none_or(|finding| findings.insert(data::identity(finding))));
                    reasons.extend(field("reason").cloned());
                }
                _ => clear += 1,
            }
        }
        let threshold = self.threshold.get(scope)?;
        let needed = match threshold {
            Threshold::Count(count) => count.get(),
            Threshold::Majority => total / 2 + 1,
            Threshold::All => total,
        };
        if total == 0 {
            return Err(Failure::new(Code::VoteUndecided, "there are no ballots"));
        }
        if needed > total && !failed.is_uncounted && self.rules == Rules::Current {
            let message = format!("`threshold` is {needed}, which {total} ballots can never reach; lower it");
            return Err(Failure::new(Code::InvalidAction, message));
        }
        let is_decided = match threshold {
            _ if !failed.is_uncounted => flags >= needed || flags + missing < needed,
            Threshold::Count(_) => flags >= needed,
            Threshold::All => clear > 0,
            Threshold::Majority => false,
        };
        if !is_decided {
            let at_least = if failed.is_uncounted { "at least " } else { "" };
            let message =
                format!("{flags} of the {needed} flags needed, with {at_least}{missing} of {total} ballots missing");
            return Err(Failure::new(Code::VoteUndecided, message));
        }
        Ok(data::record([
            ("flagged", (flags >= needed).into()),
            ("flags", flags.into()),
            ("clear", clear.into()),
            ("missing", missing.into()),
            ("total", total.into()),
            ("reasons", data::list(reasons)),
        ]))
    }
}
