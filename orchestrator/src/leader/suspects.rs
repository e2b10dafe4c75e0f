//! Finds a run that keeps killing leaders. A leader counts its own death against each run before it plans that run
//! again, and clears the count once it has caught up with it.

use std::collections::BTreeMap;

use fanfold_common::ids::RunId;
use fanfold_engine::Engine;

/// The first of the deaths came while the run was under way, and was counted against none.
const FATAL_DEATHS: u32 = 3;
/// Planning runs one at a time is slow, and one death may be chance.
const SUSPECT_DEATHS: u32 = 2;

pub const REASON: &str =
    "four orchestrators have died while planning it; check their memory and logs, and then resume it";

pub enum Verdict {
    /// It is planned along with the others.
    Clear,
    /// It is planned after the others and by itself, so that none is blamed for it.
    Suspect,
    Guilty,
}

pub struct Suspects {
    deaths: BTreeMap<RunId, u32>,
    /// A process that has outlived an outage of the store knows that its last session did not end in its death.
    is_counting: bool,
    catching_up: Vec<RunId>,
}

impl Suspects {
    pub fn new(deaths: BTreeMap<RunId, u32>, follows_outage: bool) -> Self {
        Self { catching_up: Vec::new(), deaths, is_counting: !follows_outage }
    }

    pub fn verdict(&self, run: &RunId) -> Verdict {
        match self.deaths.get(run) {
            None | Some(..SUSPECT_DEATHS) => Verdict::Clear,
            Some(SUSPECT_DEATHS..FATAL_DEATHS) => Verdict::Suspect,
            Some(_) => Verdict::Guilty,
        }
    }

    /// The counts to store before these runs are planned.
    pub fn accuse(&mut self, runs: &[RunId]) -> Vec<(RunId, u32)> {
        self.catching_up.extend_from_slice(runs);
        let deaths = |run: &RunId| (run.clone(), self.deaths.remove(run).unwrap_or(0) + 1);
        runs.iter().map(deaths).filter(|_| self.is_counting).collect()
    }

    /// Clears the counts of the runs that have not been accused, since they are paused or gone.
    pub fn clear_others(&mut self) {
        self.catching_up.extend(std::mem::take(&mut self.deaths).into_keys());
    }

    /// The counts to store along with what the engine has just decided. A leader that resigns has not died.
    pub fn take_cleared(&mut self, engine: &Engine, is_resigning: bool) -> Vec<(RunId, u32)> {
        self.catching_up.extract_if(.., |run| is_resigning || !engine.is_catching_up(run)).map(|run| (run, 0)).collect()
    }
}
