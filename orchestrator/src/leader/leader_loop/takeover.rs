//! The start of a session: planning again what earlier leaders left.

use std::time::Duration;

use fanfold_common::ids::{RunId, RunKey};
use fanfold_common::records::{Commit, Recovered};
use fanfold_store::Result;
use tokio::time::Instant;

use super::{LeaderLoop, TurnKind, unreadable};
use crate::leader::suspects::{self, Verdict};

/// How long a new leader may leave the inbox unread while it plans some runs again.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(2);

impl LeaderLoop<'_> {
    /// Plans the runs that earlier leaders left.
    pub(super) async fn take_up(
        &mut self,
        Recovered { queues, admissions, runs, unreadable: unreadable_runs, .. }: Recovered,
    ) -> Result<()> {
        self.engine.set_time(self.orchestrator.clock.now());
        self.engine.inherit_queues(queues);
        admissions.into_iter().for_each(|(token, admission)| self.engine.inherit(token, admission));
        let (clear, others): (Vec<_>, _) =
            runs.into_iter().partition(|run| matches!(self.suspects.verdict(run), Verdict::Clear));
        self.catch_up(&clear, &unreadable_runs).await?;
        for run in others {
            match self.suspects.verdict(&run) {
                Verdict::Guilty => self.loader.refuse(&run, suspects::REASON, &mut self.engine).await?,
                _ => self.catch_up(&[run], &unreadable_runs).await?,
            }
        }
        self.suspects.clear_others();
        // An item whose run is not in memory may belong to a run that could not be read, rather than a deleted one.
        if !self.loader.has_met_unreadable_run {
            self.engine.stop_unwanted();
        }
        self.turn(Vec::new(), TurnKind::Ordinary).await
    }

    /// The inbox waits meanwhile, since a report that came before its item was planned again would have no events.
    async fn catch_up(&mut self, runs: &[RunId], unreadable_runs: &[RunKey]) -> Result<()> {
        let deaths = self.suspects.accuse(runs);
        if !deaths.is_empty() {
            self.session.commit(&Commit { deaths, ..Commit::default() }).await?;
        }
        self.loader.load_runs(runs, &[], &mut self.engine).await?;
        unreadable_runs.iter().for_each(|run| self.engine.pause(*run, unreadable("an admission")));
        let began = Instant::now();
        loop {
            self.turn(Vec::new(), TurnKind::Ordinary).await?;
            if !runs.iter().any(|run| self.engine.is_planning(run)) || began.elapsed() > LONGEST_CATCH_UP {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }
}
