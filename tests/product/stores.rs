//! One conformance suite for both stores.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fanfold_common::action::QueueName;
use fanfold_common::ids::{CandidateId, Digest, Token, WorkerId};
use fanfold_common::records::*;
use fanfold_common::run::{Bundle, Controls, Page, Row, RowResult, Run, State, Status};
use fanfold_common::slot::{Attempt, Outcome, Slot, SlotAddress};
use fanfold_common::{PROTOCOL, to_json};
use fanfold_runtime::backoff::until_answered;
use fanfold_runtime::config::Config;
use fanfold_service::Client;
use fanfold_service::client::Options;
use fanfold_store::redis::RedisStore;
use fanfold_store::sqlite::SqliteStore;
use fanfold_store::*;

use crate::servers::Server;

const LONG: Duration = Duration::from_secs(600);

macro_rules! on_both_stores {
    ($(async fn $name:ident($stage:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn check($stage: Stage) $body

            #[tokio::test]
            async fn sqlite() {
                check(Stage::over(Arc::new(SqliteStore::in_memory().unwrap())).await).await;
            }

            #[tokio::test]
            async fn redis() {
                let server = Server::redis(&[]);
                let store = RedisStore::connect(&server.url().parse().unwrap(), &Config::default()).await.unwrap();
                check(Stage::over(Arc::new(store)).await).await;
            }
        }
    )*};
}

/// A store with a leader, one run, and a worker that owns all that is admitted.
struct Stage {
    store: Arc<dyn Store>,
    candidate: CandidateId,
    session: Box<dyn LeaderSession>,
    run: Run,
    owner: WorkerId,
}

impl Stage {
    async fn over(store: Arc<dyn Store>) -> Self {
        let candidate = CandidateId::random();
        let session = store.lead(candidate, LONG).await.unwrap().unwrap();
        let run = Client::new(store.clone()).submit(&Bundle::default(), to_json(&1), Options::default()).await.unwrap();
        let stage = Self { store, candidate, session, run, owner: WorkerId::random() };
        stage.beat(stage.owner, LONG, true).await;
        stage
    }

    fn admission(&self, path: &str) -> Admission {
        let slot = SlotAddress { run: self.run.spec.key, page: Page(0), path: path.into() };
        let attempt = Attempt::first(Digest::of(b""), 0);
        Admission {
            slot,
            attempt,
            permit: Permit { queue: QueueName::Sleep, gates: [].into() },
            reserved: None,
            at_ms: 0,
            worker: Some(self.owner),
            line: None,
        }
    }

    async fn admit(&self, path: &str) -> Token {
        let token = Token::random();
        self.session
            .commit(&Commit { admitted: vec![(token, self.admission(path))], ..Commit::default() })
            .await
            .unwrap();
        token
    }

    async fn beat(&self, worker: WorkerId, lease: Duration, joining: bool) -> HeartbeatReply {
        let registration = Registration { protocol: PROTOCOL, mailbox: None, offers: Vec::new() };
        self.store.heartbeat(&Heartbeat { worker, lease, joining, registration }).await.unwrap()
    }

    async fn worker(&self) -> WorkerId {
        let worker = WorkerId::random();
        self.beat(worker, LONG, true).await;
        worker
    }

    fn report(&self, token: Token, path: &str, value: &str) -> AttemptReport {
        let Admission { slot, attempt, .. } = self.admission(path);
        AttemptReport { token, fill: Some((slot, Slot::by_leader(attempt, 0, Outcome::Succeeded(to_json(&value))))) }
    }

    async fn values(&self) -> Vec<String> {
        let slots = self.store.slots(self.run.spec.key, Page(0)).await.unwrap();
        let value = |(_, slot): (_, Slot)| {
            if let Outcome::Succeeded(json) = slot.outcome { json.to_string() } else { String::new() }
        };
        slots.into_iter().map(value).collect()
    }

    async fn reported(&self) -> Vec<Token> {
        let (_, notices) = self.session.notices(Cursor::default()).await.unwrap();
        notices
            .into_iter()
            .filter_map(|notice| if let Notice::Reported(token, _) = notice { Some(token) } else { None })
            .collect()
    }
}

on_both_stores! {
    async fn a_heartbeat_shows_the_leader_and_only_the_workers_own_tokens(stage) {
        let (token, other) = (stage.admit("a").await, stage.worker().await);
        let leader = Leader::Of(stage.session.series());
        for (worker, to_run) in [(stage.owner, vec![token]), (other, vec![])] {
            assert_eq!(stage.beat(worker, LONG, false).await, HeartbeatReply::Renewed { leader, to_run, to_stop: vec![] });
        }
        stage.session.resign().await.unwrap();
        assert!(matches!(stage.beat(other, LONG, false).await, HeartbeatReply::Renewed { leader: Leader::Nobody, .. }));
    }

    async fn only_the_owner_reports_and_only_once(stage) {
        let (token, other) = (stage.admit("a").await, stage.worker().await);
        for (worker, value) in [(other, "stolen"), (stage.owner, "first"), (stage.owner, "again")] {
            stage.store.report(worker, &[], &[stage.report(token, "a", value)]).await.unwrap();
        }
        assert_eq!((stage.values().await, stage.reported().await), (vec!["\"first\"".into()], vec![token]));
    }

    async fn only_undelivered_tokens_and_those_of_lapsed_workers_are_revoked(stage) {
        let (delivered, returned, worker) = (stage.admit("a").await, stage.admit("b").await, stage.owner);
        let revoke = async |grounds, token| stage.session.revoke(Some(worker), grounds, &[AttemptReport::empty(token)]).await.unwrap();
        revoke(Grounds::LeaseEnded, delivered).await;
        revoke(Grounds::Undelivered, returned).await;
        assert_eq!(stage.reported().await, [returned]);

        stage.beat(worker, Duration::from_millis(1), false).await;
        while !stage.session.workers().await.unwrap().live.is_empty() {}
        assert_eq!(stage.beat(worker, LONG, false).await, HeartbeatReply::Lapsed);
        revoke(Grounds::LeaseEnded, delivered).await;
        stage.store.report(worker, &[], &[stage.report(delivered, "a", "late")]).await.unwrap();
        assert_eq!((stage.reported().await, stage.values().await), (vec![returned, delivered], vec![]));
    }

    async fn a_start_is_recorded_for_its_owner_until_the_report(stage) {
        let (first, second, other) = (stage.admit("a").await, stage.admit("b").await, stage.worker().await);
        stage.store.report(stage.owner, &[first], &[]).await.unwrap();
        stage.store.report(other, &[second], &[]).await.unwrap();
        assert_eq!(stage.session.workers().await.unwrap().started, [first].into());
        stage.store.report(stage.owner, &[], &[stage.report(first, "a", "")]).await.unwrap();
        stage.store.report(stage.owner, &[first], &[]).await.unwrap();
        assert!(stage.session.workers().await.unwrap().started.is_empty());
    }

    async fn a_worker_that_leaves_is_told_apart_from_one_that_is_lost(stage) {
        stage.beat(WorkerId::random(), Duration::from_millis(1), true).await;
        stage.store.leave(stage.owner).await.unwrap();
        while !stage.session.workers().await.unwrap().live.is_empty() {}
        assert_eq!(stage.session.workers().await.unwrap().departed, [stage.owner]);
    }

    async fn a_new_session_fences_the_old_and_inherits_its_work(stage) {
        let token = stage.admit("a").await;
        assert!(stage.store.lead(CandidateId::random(), LONG).await.unwrap().is_none());
        let successor = stage.store.lead(stage.candidate, LONG).await.unwrap().unwrap();
        let late = Commit { closed: vec![token], ..Commit::default() };
        for refused in [stage.session.commit(&late).await, stage.session.renew().await, stage.session.resign().await, stage.session.revoke(Some(stage.owner), Grounds::Undelivered, &[AttemptReport::empty(token)]).await] {
            assert!(matches!(refused, Err(StoreError::Deposed)));
        }
        assert_eq!(successor.recover().await.unwrap().admissions, [(token, stage.admission("a"))]);
        successor.resign().await.unwrap();
        assert!(!stage.store.has_leader().await.unwrap());
    }

    async fn a_successor_inherits_what_runs_and_what_was_reported_unseen(stage) {
        let (worker, admitted) = (stage.owner, ["a", "b", "c"].map(|path| (Token::random(), stage.admission(path))));
        let [seen, unseen, running] = admitted.each_ref().map(|(token, _)| *token);
        stage.session.commit(&Commit { admitted: admitted.into(), ..Commit::default() }).await.unwrap();
        let close = async |session: &dyn LeaderSession, closed| {
            let applied = Some(session.notices(Cursor::default()).await.unwrap().0);
            session.commit(&Commit { applied, closed, ..Commit::default() }).await.unwrap();
        };
        let take_over = async || {
            let session = stage.store.lead(stage.candidate, LONG).await.unwrap().unwrap();
            let open = session.recover().await.unwrap().admissions;
            (session, BTreeSet::from_iter(open.into_iter().map(|(token, _)| token)))
        };
        stage.store.report(worker, &[], &[stage.report(seen, "a", "")]).await.unwrap();
        close(&*stage.session, vec![seen]).await;
        stage.store.report(worker, &[], &[stage.report(unseen, "b", "")]).await.unwrap();
        let (successor, open) = take_over().await;
        assert_eq!(open, [unseen, running].into());
        stage.store.report(worker, &[], &[stage.report(running, "c", "")]).await.unwrap();
        close(&*successor, vec![unseen, running]).await;
        assert!(take_over().await.1.is_empty());
    }

    async fn notices_stay_until_they_are_committed(stage) {
        let (cursor, first) = stage.session.notices(Cursor::default()).await.unwrap();
        assert!(matches!(&first[..], [Notice::Submitted(id, key), Notice::WorkersChanged] if (id, key) == (&stage.run.spec.id, &stage.run.spec.key)));
        stage.worker().await;
        assert_eq!(stage.session.notices(Cursor::default()).await.unwrap().1.len(), 3);
        stage.session.commit(&Commit { applied: Some(cursor), ..Commit::default() }).await.unwrap();
        assert!(matches!(stage.session.notices(Cursor::default()).await.unwrap().1[..], [Notice::WorkersChanged]));
    }

    async fn a_stop_is_announced_and_is_repeated_in_heartbeats(stage) {
        let (kept, stopped, worker) = (stage.admit("a").await, stage.admit("b").await, stage.owner);
        let mut notifier = stage.store.listen(Topic::Stops).await.unwrap();
        stage.session.commit(&Commit { to_stop: vec![stopped], ..Commit::default() }).await.unwrap();
        tokio::time::timeout(LONG / 10, notifier.wait(LONG)).await.unwrap();
        assert_eq!(stage.beat(worker, LONG, false).await, HeartbeatReply::Renewed { leader: Leader::Of(stage.session.series()), to_run: vec![kept], to_stop: vec![stopped] });
    }

    async fn updating_and_erasing_need_the_controls_that_were_read(stage) {
        let Stage { store, run, .. } = &stage;
        let controls = Controls { revision: 1, priority: 5, ..Controls::default() };
        assert!(store.update_controls(run, &controls).await.unwrap() && !store.update_controls(run, &controls).await.unwrap() && !store.erase(run).await.unwrap());
        let steered = store.run(&run.spec.id).await.unwrap().unwrap();
        assert!(steered.controls == controls && store.erase(&steered).await.unwrap());
    }

    async fn nothing_is_written_for_an_erased_run(stage) {
        let (token, worker, Stage { store, run, session, .. }) = (stage.admit("a").await, stage.owner, &stage);
        let status = Some(Status { state: State::Succeeded, ended_ms: Some(5), ..Status::default() });
        let results = vec![(0, RowResult { value: Some(to_json(&())), errors: Vec::new() })];
        let commit = Commit { runs: vec![RunUpdate { status, results, events: b"x\n".into(), ..RunUpdate::of(&run.spec) }], ..Commit::default() };
        session.commit(&commit).await.unwrap();
        assert_eq!(store.results(run.spec.key, 0..1).await.unwrap()[0].as_ref().unwrap().value.as_ref().unwrap().get(), "null");
        assert_eq!((session.ended_before(5).await.unwrap().len(), session.ended_before(6).await.unwrap().len()), (0, 1));

        assert!(store.erase(run).await.unwrap());
        store.report(worker, &[], &[stage.report(token, "a", "late")]).await.unwrap();
        session.commit(&commit).await.unwrap();
        assert!(store.run(&run.spec.id).await.unwrap().is_none() && store.listings(None, 9).await.unwrap().is_empty());
        assert!(stage.values().await.is_empty() && store.events(run.spec.key, 0).await.unwrap().is_empty());
        assert!(store.results(run.spec.key, 0..1).await.unwrap()[0].is_none() && stage.reported().await == [token]);
    }

    async fn runs_are_paged_and_the_cap_and_replies_are_kept(stage) {
        let client = Client::new(stage.store.clone());
        for _ in 0..2 {
            client.submit(&Bundle::default(), to_json(&1), Options::default()).await.unwrap();
        }
        let (first, next) = client.runs(None, 2).await.unwrap();
        let (rest, end) = client.runs(next.as_deref(), 2).await.unwrap();
        assert!((first.len(), rest.len(), end) == (2, 1, None) && first.iter().chain(&rest).is_sorted_by(|a, b| a.spec.listing() > b.spec.listing()));

        for cap in [7.try_into().ok(), None] {
            client.set_cap(cap).await.unwrap();
            assert_eq!((stage.session.workers().await.unwrap().cap, client.snapshot().await.unwrap().workers.cap), (cap, cap));
        }
        let reply = Reply { run: stage.run.spec.id.clone(), queue: "q".into(), to: None, correlation_id: Some("c".into()), generation: None };
        client.add_reply(&reply).await.unwrap();
        client.add_reply(&reply).await.unwrap();
        assert_eq!(client.owed_replies().await.unwrap(), std::slice::from_ref(&reply));
        client.remove_reply(&reply).await.unwrap();
        assert_eq!(client.owed_replies().await.unwrap(), []);
    }

    async fn large_inputs_and_batches_arrive_whole_and_in_order(stage) {
        let client = Client::new(stage.store.clone());
        let mut submission = client.begin(&Bundle::default());
        for line in 0..20_000 {
            submission.push_row(&Row(line, to_json(&"x".repeat(100)), None)).await.unwrap();
        }
        let run = submission.seal(None, Options::default()).await.unwrap();
        assert!(client.rows(&run.spec, 0..20_000).await.unwrap().iter().map(|row| row.0).eq(0..20_000));

        let admitted = Vec::from_iter((0..9000).map(|index| (Token::random(), stage.admission(&format!("a[{index}]")))));
        stage.session.commit(&Commit { admitted: admitted.clone(), ..Commit::default() }).await.unwrap();
        let (worker, tokens) = (stage.owner, Vec::from_iter(admitted.iter().map(|(token, _)| *token)));
        let reports = Vec::from_iter(admitted.iter().map(|(token, admission)| stage.report(*token, admission.slot.path.as_str(), "")));
        stage.store.report(worker, &tokens, &reports).await.unwrap();
        assert_eq!((stage.values().await.len(), stage.reported().await), (9000, tokens));
    }
}

async fn check_quiet_period(store: Arc<dyn Store>, restart: impl FnOnce()) {
    let stage = Stage::over(store).await;
    assert!(stage.session.recover().await.unwrap().quiet_for.is_zero());
    restart();
    let successor = until_answered(|| stage.store.lead(stage.candidate, LONG)).await.unwrap();
    assert!(!successor.recover().await.unwrap().quiet_for.is_zero());
}

#[tokio::test]
async fn after_a_restart_both_stores_tell_the_next_leader_to_admit_nothing_for_a_while() {
    let mut server = Server::redis(&["--appendfsync", "always"]);
    let redis = RedisStore::connect(&server.url().parse().unwrap(), &Config::default()).await.unwrap();
    check_quiet_period(Arc::new(redis), || {
        server.kill();
        server.start();
    })
    .await;
    let sqlite = SqliteStore::in_memory().unwrap();
    check_quiet_period(Arc::new(sqlite.clone()), || sqlite.note_restart()).await;
}
