//! One term as leader: rebuild, then take turns until the term ends.

use std::sync::Arc;
use std::time::Duration;

use fanfold_broker::Outgoing;
use fanfold_common::records::{Cursor, Landing, Notice};
use fanfold_common::time::{Millis, millis};
use fanfold_engine::{EncodedMessage, Engine, Settings, Turn};
use fanfold_store::{Result, StoreError, Term};
use fanfold_telemetry::traces;
use indexmap::IndexSet;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Orchestrator;
use super::loader::Loader;
use super::publisher::Publisher;
use super::sweeper::{Sweeper, enforce_retention};

const SWEEP_INTERVAL_MS: Millis = 250;
/// How long a leader that is shutting down waits for its last messages to go out.
const LAST_PUBLISH: Duration = Duration::from_millis(300);
/// How long a new leader may leave the inbox unread while it plans its runs again.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(2);
const QUIET: &str = "Redis has restarted or failed over, so nothing starts until workers have stopped what it forgot";

type Inbox = mpsc::Receiver<Result<(Cursor, Vec<Notice>)>>;

struct Reign<'o> {
    orchestrator: &'o Orchestrator,
    term: Arc<dyn Term>,
    publisher: &'o Publisher,
    engine: Engine,
    loader: Loader,
    sweeper: Sweeper,
    quiet_until: Millis,
    next_sweep: Millis,
    /// The notices up to here have been given to the engine, but not yet committed.
    applied: Option<Cursor>,
    began: Instant,
}

/// Returns without an error only after `shutdown`.
pub async fn reign(
    orchestrator: &Orchestrator,
    term: Arc<dyn Term>,
    publisher: &Publisher,
    follows_outage: bool,
    shutdown: &CancellationToken,
) -> Result<()> {
    tracing::info!("leading");
    orchestrator.metrics.leader.set(1);
    let (notices, inbox) = mpsc::channel(16);
    let _reader = AbortOnDropHandle::new(tokio::spawn(read_inbox(term.clone(), notices)));
    let renewals = AbortOnDropHandle::new(orchestrator.renewer.spawn(keep_renewing(term.clone(), orchestrator.lease)));
    let turns = async {
        let reign = Reign::rebuild(orchestrator, term.clone(), publisher, follows_outage).await?;
        reign.take_turns(inbox, shutdown).await
    };
    tokio::select! {
        biased;
        ended = renewals => Err(ended.unwrap_or(StoreError::Deposed)),
        error = enforce_retention(orchestrator, &*term) => Err(error),
        ended = turns => ended,
    }?;
    let _published = timeout(LAST_PUBLISH, publisher.flush()).await;
    term.resign().await
}

async fn read_inbox(term: Arc<dyn Term>, notices: mpsc::Sender<Result<(Cursor, Vec<Notice>)>>) {
    let mut cursor = Some(Cursor::default());
    while let Some(after) = cursor {
        let read = term.notices(after).await;
        cursor = read.as_ref().ok().map(|(cursor, _)| *cursor);
        let _reign_goes_on = notices.send(read).await;
    }
}

async fn keep_renewing(term: Arc<dyn Term>, lease: Duration) -> StoreError {
    loop {
        sleep(lease / 4).await;
        if let Err(error) = term.renew().await {
            return error;
        }
    }
}

impl<'o> Reign<'o> {
    async fn rebuild(
        orchestrator: &'o Orchestrator,
        term: Arc<dyn Term>,
        publisher: &'o Publisher,
        follows_outage: bool,
    ) -> Result<Self> {
        let Orchestrator { store, cap, lease, only_queues, retention, clock, .. } = orchestrator;
        let settings = Settings { cap: *cap, only_queues: only_queues.clone(), retention: *retention };
        let (recovered, now) = (term.recover().await?, clock.now());
        let quiet_until = now + millis(recovered.quiet_for);
        let mut reign = Self {
            orchestrator,
            term,
            publisher,
            engine: Engine::new(settings, fastrand::Rng::new()),
            loader: Loader::new(store.clone()),
            sweeper: Sweeper::new(millis(*lease), now, quiet_until, follows_outage),
            quiet_until,
            next_sweep: now,
            applied: None,
            began: Instant::now(),
        };
        reign.engine.set_time(now);
        reign.engine.inherit_holds(recovered.holds);
        recovered.admissions.into_iter().for_each(|(token, admission)| reign.engine.inherit(token, admission));
        reign.loader.load_runs(&recovered.runs, &[], &mut reign.engine).await?;
        reign.engine.stop_unwanted();
        Ok(reign)
    }

    async fn take_turns(mut self, mut inbox: Inbox, shutdown: &CancellationToken) -> Result<()> {
        let clock = self.orchestrator.clock;
        // A landing that came before its item was planned again would have no events.
        self.turn(Vec::new(), false).await?;
        while self.engine.is_planning() && self.began.elapsed() < LONGEST_CATCH_UP {
            tokio::task::yield_now().await;
            self.turn(Vec::new(), false).await?;
        }
        loop {
            let wait = self.engine.next_turn().unwrap_or(Millis::MAX).min(self.next_sweep).saturating_sub(clock.now());
            let mut reads = Vec::new();
            if wait == 0 {
                tokio::task::yield_now().await;
            } else {
                tokio::select! {
                    biased;
                    read = inbox.recv() => reads.extend(read),
                    () = sleep(Duration::from_millis(wait)) => {}
                    () = shutdown.cancelled() => {}
                }
            }
            reads.extend(std::iter::from_fn(|| inbox.try_recv().ok()));
            let mut notices = Vec::new();
            for read in reads {
                let (cursor, more) = read?;
                self.applied = Some(cursor);
                notices.extend(more);
            }
            let is_last = shutdown.is_cancelled();
            self.turn(notices, is_last).await?;
            if is_last {
                return Ok(());
            }
        }
    }

    async fn turn(&mut self, notices: Vec<Notice>, is_last: bool) -> Result<()> {
        let (clock, began) = (self.orchestrator.clock, self.began);
        let stopwatch = move || began.elapsed();
        self.engine.set_time(clock.now());
        let (mut changed, mut submitted) = (IndexSet::new(), Vec::new());
        for notice in notices {
            match notice {
                Notice::Submitted(id, key) => {
                    changed.insert(id);
                    submitted.push(key);
                }
                Notice::RunChanged(id) => drop(changed.insert(id)),
                Notice::WorkersChanged => self.next_sweep = 0,
                Notice::Claimed(worker, token) => self.engine.claimed(worker, token),
                Notice::Landed(token, slot) => self.engine.landed(token, slot),
            }
        }
        self.loader.load_runs(&Vec::from_iter(changed), &submitted, &mut self.engine).await?;
        let sweeps = self.next_sweep <= clock.now();
        if sweeps {
            self.sweep().await?;
        }
        if self.loader.load_pages(self.engine.plan(&stopwatch), &mut self.engine).await? {
            self.engine.plan(&stopwatch);
        }
        if self.loader.look_up(&mut self.engine).await? {
            self.engine.plan(&stopwatch);
        }

        let is_quiet = clock.now() < self.quiet_until;
        let halt =
            [(is_last, "the orchestrator is handing over"), (is_quiet, QUIET)].into_iter().find(|(holds, _)| *holds);
        self.engine.set_halt(halt.map(|(_, reason)| reason.into()).or_else(|| self.publisher.outage()));
        self.engine.set_time(clock.now());
        let Turn { mut commit, messages, observations } = self.engine.end_turn(&stopwatch);
        observations.into_iter().for_each(|observation| self.orchestrator.metrics.record(observation));
        if !commit.to_stop.is_empty() {
            // Whatever is not taken back here has been claimed, so its holder will hear of the stop.
            self.term.revoke(None, &Vec::from_iter(commit.to_stop.iter().copied().map(Landing::empty))).await?;
        }
        if commit.only_tidies() && !((sweeps || is_last) && self.applied.is_some()) {
            self.engine.postpone(commit);
            return Ok(());
        }
        commit.applied = self.applied.take();
        self.term.commit(&commit).await?;
        // Dying here leaves admissions that nobody claims, and the next leader takes those back.
        let outgoing = |EncodedMessage { run, queue, body }| Outgoing { queue, body, trace: traces::root_of(run) };
        self.publisher.send(messages.into_iter().map(outgoing).collect());
        Ok(())
    }

    async fn sweep(&mut self) -> Result<()> {
        let (roster, now) = (self.term.roster().await?, self.orchestrator.clock.now());
        self.next_sweep = now + SWEEP_INTERVAL_MS;
        self.orchestrator.metrics.workers.set(roster.workers.len() as i64);
        let cap = roster.cap.map_or(self.orchestrator.cap, |cap| cap.get() as usize);
        self.orchestrator.metrics.concurrency_limit.set(cap as i64);
        self.engine.set_supply(
            cap,
            self.orchestrator.limits.iter().chain(roster.workers.iter().flat_map(|(_, offers)| offers)),
        );
        if self.publisher.has_lost_messages() {
            self.sweeper.doubt_messages(now);
        }
        for (holder, landings) in self.sweeper.overdue(&roster, &self.engine, now) {
            self.term.revoke(holder, &landings).await?;
        }
        Ok(())
    }
}
