//! One session as leader: rebuild, then take turns until the session ends.

mod takeover;

use std::sync::Arc;
use std::time::Duration;

use fanfold_broker::Envelope;
use fanfold_common::ids::RunKey;
use fanfold_common::records::{Commit, Cursor, Grounds, Notice, Recovered, Workers};
use fanfold_common::time::{Millis, millis};
use fanfold_common::waiting::WaitReason;
use fanfold_engine::{Cap, EncodedMessage, Engine, Settings, Turn};
use fanfold_store::{LeaderSession, Result, StoreError};
use fanfold_telemetry::{MAIN_THREAD, traces};
use indexmap::IndexSet;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::loader::Loader;
use super::mailboxes::Mailboxes;
use super::publisher::Publisher;
use super::suspects::Suspects;
use super::sweeper::{Sweeper, enforce_retention};
use super::{Orchestrator, lease};

const SWEEP_INTERVAL_MS: Millis = 250;
/// How long a leader that is shutting down waits for its last messages to go out.
const LAST_PUBLISH: Duration = Duration::from_millis(300);

type Inbox = mpsc::Receiver<Result<(Cursor, Vec<Notice>)>>;

#[derive(Clone, Copy, PartialEq)]
enum TurnKind {
    Ordinary,
    /// The leader is shutting down, so it stores what it knows and admits nothing.
    Last,
}

struct LeaderLoop<'o> {
    orchestrator: &'o Orchestrator,
    session: Arc<dyn LeaderSession>,
    publisher: &'o Publisher,
    engine: Engine,
    loader: Loader,
    /// The runs whose slow templates have been rendered.
    rendered: mpsc::UnboundedReceiver<RunKey>,
    suspects: Suspects,
    sweeper: Sweeper,
    mailboxes: Mailboxes,
    /// How many live workers speak another protocol.
    incompatible_workers: usize,
    has_only_incompatible_workers: bool,
    quiet_until: Millis,
    next_sweep: Millis,
    /// The notices up to here have been given to the engine, but not yet committed.
    applied: Option<Cursor>,
    began: Instant,
}

/// Returns without an error once it has resigned: after `shutdown`, or to begin a new series of tokens.
pub async fn lead(
    orchestrator: &Orchestrator,
    session: Arc<dyn LeaderSession>,
    publisher: &Publisher,
    follows_outage: bool,
    shutdown: &CancellationToken,
) -> Result<()> {
    tracing::info!("leading");
    orchestrator.metrics.leader.set(1);
    let progress = orchestrator.health.working_part(MAIN_THREAD);
    let (notices, inbox) = mpsc::channel(4);
    let _reader = AbortOnDropHandle::new(tokio::spawn(read_inbox(session.clone(), notices)));
    let turns = async {
        let (mut leader_loop, recovered) =
            LeaderLoop::new(orchestrator, session.clone(), publisher, follows_outage).await?;
        leader_loop.take_up(recovered).await?;
        leader_loop.take_turns(inbox, shutdown).await
    };
    tokio::select! {
        biased;
        error = lease::keep(orchestrator, session.clone(), progress) => Err(error),
        error = enforce_retention(orchestrator, &*session) => Err(error),
        ended = turns => ended,
    }?;
    let _published = timeout(LAST_PUBLISH, publisher.flush()).await;
    session.resign().await
}

async fn read_inbox(session: Arc<dyn LeaderSession>, notices: mpsc::Sender<Result<(Cursor, Vec<Notice>)>>) {
    let mut cursor = Some(Cursor::default());
    while let Some(after) = cursor {
        let read = session.notices(after).await;
        cursor = read.as_ref().ok().map(|(cursor, _)| *cursor);
        let _else_the_loop_has_ended = notices.send(read).await;
    }
}

fn unreadable(record: &str) -> String {
    StoreError::Unreadable(record.into()).to_string()
}

impl<'o> LeaderLoop<'o> {
    async fn new(
        orchestrator: &'o Orchestrator,
        session: Arc<dyn LeaderSession>,
        publisher: &'o Publisher,
        follows_outage: bool,
    ) -> Result<(Self, Recovered)> {
        let Orchestrator { store, cap, lease, only_queues, retention, memory_limit, clock, .. } = orchestrator;
        let settings = Settings {
            cap: *cap,
            only_queues: only_queues.clone(),
            retention: *retention,
            memory_limit: *memory_limit,
        };
        let mut recovered = session.recover().await?;
        let (when_rendered, rendered) = mpsc::unbounded_channel();
        let now = clock.now();
        let quiet_until = now + millis(recovered.quiet_for);
        let leader_loop = Self {
            orchestrator,
            engine: Engine::new(settings, session.series(), fastrand::Rng::new()),
            session,
            publisher,
            mailboxes: Mailboxes::new(millis(*lease)),
            incompatible_workers: 0,
            has_only_incompatible_workers: false,
            loader: Loader::new(store.clone(), when_rendered),
            rendered,
            suspects: Suspects::new(std::mem::take(&mut recovered.deaths), follows_outage),
            sweeper: Sweeper::new(millis(*lease), now, quiet_until, follows_outage),
            quiet_until,
            next_sweep: now,
            applied: None,
            began: Instant::now(),
        };
        Ok((leader_loop, recovered))
    }

    async fn take_turns(mut self, mut inbox: Inbox, shutdown: &CancellationToken) -> Result<()> {
        let clock = self.orchestrator.clock;
        loop {
            let wait = self.engine.next_turn().unwrap_or(Millis::MAX).min(self.next_sweep).saturating_sub(clock.now());
            let mut reads = Vec::new();
            if wait == 0 {
                tokio::task::yield_now().await;
            } else {
                tokio::select! {
                    biased;
                    read = inbox.recv() => reads.extend(read),
                    Some(run) = self.rendered.recv() => self.engine.touch(run),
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
            if shutdown.is_cancelled() || self.engine.is_low_on_tokens() {
                return self.turn(notices, TurnKind::Last).await;
            }
            self.turn(notices, TurnKind::Ordinary).await?;
        }
    }

    /// Applies the notices, plans and admits what they make possible, commits that, and then publishes it.
    async fn turn(&mut self, notices: Vec<Notice>, kind: TurnKind) -> Result<()> {
        let clock = self.orchestrator.clock;
        let began = self.began;
        let stopwatch = move || began.elapsed();
        self.engine.set_time(clock.now());
        std::iter::from_fn(|| self.rendered.try_recv().ok()).for_each(|run| self.engine.touch(run));
        self.apply(notices).await?;
        let is_sweep_due = self.next_sweep <= clock.now();
        if is_sweep_due {
            self.sweep().await?;
        }
        if self.loader.load_rows(self.engine.plan(&stopwatch), &mut self.engine).await? {
            self.engine.plan(&stopwatch);
        }
        if self.loader.look_up(&mut self.engine, clock.now()).await? {
            self.engine.plan(&stopwatch);
        }

        self.engine.set_halt(self.reason_to_halt(kind));
        self.engine.set_time(clock.now());
        let Turn { commit, messages, observations } = self.engine.end_turn(&stopwatch);
        let commit = Commit { deaths: self.suspects.take_cleared(&self.engine, kind == TurnKind::Last), ..commit };
        observations.into_iter().for_each(|observation| self.orchestrator.metrics.record(observation));
        let must_trim_inbox = self.applied.is_some() && (is_sweep_due || kind == TurnKind::Last);
        if commit.can_wait() && !must_trim_inbox {
            self.engine.postpone(commit);
            return Ok(());
        }
        self.commit_and_publish(commit, messages).await
    }

    async fn apply(&mut self, notices: Vec<Notice>) -> Result<()> {
        let mut changed = IndexSet::new();
        let mut submitted = Vec::new();
        for notice in notices {
            match notice {
                Notice::Submitted(id, key) => {
                    changed.insert(id);
                    submitted.push(key);
                }
                Notice::RunChanged(id) => drop(changed.insert(id)),
                Notice::WorkersChanged => self.next_sweep = self.orchestrator.clock.now(),
                Notice::Started(worker, token) => self.engine.started(worker, token),
                Notice::Reported(token, slot) => self.engine.reported(token, slot),
                Notice::Unreadable(token) => self.engine.reported_unreadable(token, unreadable("a worker's report")),
            }
        }
        self.loader.load_runs(&Vec::from_iter(changed), &submitted, &mut self.engine).await
    }

    fn reason_to_halt(&self, kind: TurnKind) -> Option<WaitReason> {
        if kind == TurnKind::Last {
            Some(WaitReason::Handover)
        } else if self.orchestrator.clock.now() < self.quiet_until {
            Some(WaitReason::QuietPeriod)
        } else if self.has_only_incompatible_workers {
            Some(WaitReason::IncompatibleWorkers)
        } else {
            self.publisher.outage().map(WaitReason::BrokerOutage)
        }
    }

    async fn commit_and_publish(&mut self, commit: Commit, messages: Vec<EncodedMessage>) -> Result<()> {
        self.session.commit(&Commit { applied: self.applied.take(), ..commit }).await?;
        // If the process dies here, the workers hand these admissions back once they see that it no longer leads.
        let envelope = |EncodedMessage { run, worker, body }| {
            Some(Envelope { to: self.mailboxes.of(worker)?, body, trace: traces::root_of(run) })
        };
        self.publisher.send(messages.into_iter().filter_map(envelope).collect());
        Ok(())
    }

    async fn sweep(&mut self) -> Result<()> {
        let Orchestrator { store, queue, cap, limits, clock, metrics, .. } = self.orchestrator;
        let (workers, memory) = futures::try_join!(self.session.workers(), store.memory())?;
        self.engine.set_store_memory(memory);
        metrics.redis_memory.set(memory.map_or(0.0, |memory| memory.used as f64 / memory.most as f64));
        let now = clock.now();
        self.next_sweep = now + SWEEP_INTERVAL_MS;
        metrics.runs_paused.set(workers.paused_runs as i64);
        metrics.workers.set(workers.live.len() as i64);
        let cap = workers.cap.map_or(*cap, |cap| Cap::Set(cap.get() as usize));
        metrics.concurrency_limit.set(cap.get() as i64);
        self.note_incompatible(&workers);
        for (owner, reports) in self.mailboxes.take_back(queue.take_returned(), &self.engine, now) {
            self.session.revoke(owner, Grounds::Undelivered, &reports).await?;
        }
        self.mailboxes.update(&workers, now);
        self.engine.set_offers(cap, limits.iter().map(|offer| (None, offer)).chain(self.mailboxes.offers(&workers)));
        for (owner, reports) in self.sweeper.overdue(&workers, &self.engine, now) {
            self.session.revoke(owner, Grounds::LeaseEnded, &reports).await?;
        }
        Ok(())
    }

    fn note_incompatible(&mut self, workers: &Workers) {
        let count = workers.live.iter().filter(|(_, registration)| !registration.is_compatible()).count();
        if count > self.incompatible_workers {
            tracing::error!(count, "workers of another release get no items; upgrade whichever side is older");
        }
        self.incompatible_workers = count;
        self.has_only_incompatible_workers = count > 0 && count == workers.live.len();
    }
}
