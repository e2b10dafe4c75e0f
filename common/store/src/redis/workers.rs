//! Reads what workers and leaders store of themselves.

use std::num::NonZeroU32;

use fanfold_common::ids::{CandidateId, Epoch};
use fanfold_common::records::{Leader, Registration, Workers};
use fanfold_common::{Json, PROTOCOL};

use super::keys::Keys;
use super::script::Call;
use super::{parse, parse_all, script};
use crate::{Result, decode};

type StoredWorkers = (Vec<(String, String)>, Vec<String>, Vec<(String, String)>, Vec<String>, Option<u32>, usize);

pub fn workers_call(keys: &Keys) -> Call {
    let Keys { leases, offers, departed, owners, started, cap, clock, paused, .. } = keys;
    script::WORKERS.on(&[leases, offers, departed, owners, started, cap, clock, paused])
}

pub fn read_workers((live, departed, owners, started, cap, paused_runs): StoredWorkers) -> Result<Workers> {
    let live = live.into_iter().map(|(worker, stored)| Ok((parse(worker)?, read_registration(&stored))));
    let owners = owners.into_iter().map(|(token, worker)| Ok((parse(token)?, worker.parse().ok())));
    Ok(Workers {
        live: live.collect::<Result<_>>()?,
        departed: parse_all(departed)?,
        owners: owners.collect::<Result<_>>()?,
        started: parse_all(started)?.into_iter().collect(),
        cap: cap.and_then(NonZeroU32::new),
        paused_runs,
    })
}

/// A worker of another protocol offers nothing. An offer that a later version wrote is left out, so that the worker's
/// other offers still count.
fn read_registration(stored: &str) -> Registration {
    match decode::<Registration<Json>>(stored.as_bytes()) {
        Ok(Registration { protocol: PROTOCOL, mailbox, offers }) => {
            let offers = offers.iter().filter_map(|offer| decode(offer.get().as_bytes()).ok()).collect();
            Registration { protocol: PROTOCOL, mailbox, offers }
        }
        other => Registration { protocol: other.map_or(0, |other| other.protocol), mailbox: None, offers: Vec::new() },
    }
}

/// The value of the `leader` key.
pub fn session_name(candidate: CandidateId, epoch: Epoch) -> String {
    format!("{candidate} {epoch} {PROTOCOL}")
}

pub fn read_leader(session_name: Option<String>) -> Result<Leader> {
    let Some(name) = session_name else { return Ok(Leader::Nobody) };
    Ok(match Vec::from_iter(name.split(' '))[..] {
        [_, epoch, protocol] if protocol.parse() == Ok(PROTOCOL) => Leader::Of(parse::<Epoch>(epoch)?.series()),
        _ => Leader::Incompatible,
    })
}
