//! The fleet's store.

mod cluster;
mod cohorts;
mod inbox;
mod kept;
mod keys;
mod link;
mod memory;
mod permissions;
mod reads;
mod script;
mod server;
mod session;
mod workers;

use std::num::NonZeroU32;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use fanfold_common::ids::{CandidateId, Digest, Epoch, RunKey, Token, WorkerId};
use fanfold_common::records::{AttemptReport, FleetSnapshot, Heartbeat, HeartbeatReply, Reply, StoreMemory, Submitted};
use fanfold_common::run::{Controls, Origin, Run, Spec, Upload};
use fanfold_common::time::millis;
use fanfold_common::{Json, encode};
use fanfold_runtime::backoff::until_answered;
use fanfold_runtime::clock::Clock;
use fanfold_runtime::config::{Addresses, Config};
use futures::StreamExt;
use parking_lot::Mutex;
use redis::aio::PubSub;
use redis::{InfoDict, cmd};
use rustc_hash::FxHashSet;
use tokio::sync::OnceCell;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use self::cohorts::read_cohort;
use self::keys::Keys;
use self::link::Link;
use self::script::{CHUNK, Id};
use self::server::Server;
use self::session::RedisSession;
use self::workers::{read_leader, read_workers, session_name, workers_call};
use crate::notifier::Notifier;
use crate::{
    DEPARTURES_KEPT, FleetStore, LeaderSession, Listener, Notifications, ReplyStore, Result, RunWriter, StoreError,
    Topic, WorkerStore, decode,
};

const UPLOAD_EXPIRY: Duration = Duration::from_secs(3600);
const SHORTEST_DATA_TIMEOUT: Duration = Duration::from_secs(10);
const PRIMARY_POLL: Duration = Duration::from_millis(500);

pub struct RedisStore {
    server: Arc<Server>,
    keys: Arc<Keys>,
    data: Arc<Link>,
    /// Leases have a connection of their own, so that a large result cannot hold up a renewal.
    leases: Arc<Link>,
    /// How many runs may be under way before one from the HTTP API is refused.
    backlog: usize,
    notifier: Notifier,
    run_subscriber: OnceCell<AbortOnDropHandle<()>>,
    stop_subscriber: OnceCell<AbortOnDropHandle<()>>,
    _primary_watch: Option<AbortOnDropHandle<()>>,
    /// Until then the server is taken to have no `maxmemory`.
    unlimited_until: Mutex<Option<Instant>>,
    /// Once this is set, an empty namespace means that Redis has lost it.
    seen_in_use: AtomicBool,
}

impl RedisStore {
    pub async fn connect(addresses: &Addresses, config: &Config) -> Result<Self> {
        let server = Arc::new(Server::new(addresses, config)?);
        let keys = Arc::new(Keys::new(&config.namespace));
        let data = Arc::new(Link::new(&server, data_timeout(config.lease)));
        let leases = Arc::new(Link::new(&server, config.lease / 3));
        let read_info = async || data.query::<InfoDict>(&cmd("INFO")).await;
        let of_one = if addresses.len() == 1 { Some(read_info().await?) } else { None };
        let info = match of_one.filter(|info| info.get("cluster_enabled") != Some(1)) {
            Some(info) => info,
            None => {
                server.join_cluster(&keys.leader).await?;
                data.follow(&server.locate().await?).await;
                read_info().await?
            }
        };
        server.check(&info)?;
        let watch = server.can_fail_over().then(|| follow_failovers(server.clone(), [data.clone(), leases.clone()]));
        let store = Self {
            server,
            keys,
            data,
            leases,
            backlog: config.backlog(),
            notifier: Notifier::default(),
            run_subscriber: OnceCell::new(),
            stop_subscriber: OnceCell::new(),
            _primary_watch: watch.map(|watch| AbortOnDropHandle::new(tokio::spawn(watch))),
            unlimited_until: Mutex::default(),
            seen_in_use: AtomicBool::new(false),
        };
        store.note_memory(&info);
        Ok(store)
    }

    /// Lists an upload until it is submitted or discarded.
    pub async fn note_upload(&self, key: RunKey, upload: &Upload) -> Result<()> {
        let mut call = script::NOTE_UPLOAD.on(&[&self.keys.uploads]);
        self.data.call(call.arg((key.to_string(), encode(upload)))).await
    }

    /// Forgets those whose data has expired.
    pub async fn uploads(&self) -> Result<Vec<(RunKey, Upload)>> {
        let noted: Vec<(String, Vec<u8>)> = self.data.query(cmd("HGETALL").arg(&self.keys.uploads)).await?;
        let mut uploads = Vec::new();
        for (key, upload) in noted {
            let (key, upload): (RunKey, Upload) = (parse(key)?, decode(&upload)?);
            let data = (self.keys.inputs(key), self.keys.cache(key));
            let is_recent = Clock::system().now() < upload.started_ms + millis(UPLOAD_EXPIRY);
            if is_recent || self.data.query::<u32>(cmd("EXISTS").arg(data)).await? > 0 {
                uploads.push((key, upload));
            } else {
                self.discard(key).await?;
            }
        }
        Ok(uploads)
    }

    /// Listeners also look now and then, so they need not wait for a subscription that is refused, as by a full Redis 8.
    async fn start_subscriber(&self, channel: &str) -> AbortOnDropHandle<()> {
        let server = self.server.clone();
        let channel = channel.to_owned();
        let notifier = self.notifier.clone();
        let mut subscription = server.subscribe(&channel).await.ok();
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                let mut notifies = futures::stream::iter(subscription).flat_map(PubSub::into_on_message);
                while let Some(notify) = notifies.next().await {
                    decode(notify.get_payload_bytes()).into_iter().for_each(|topic| notifier.notify(topic));
                }
                subscription = Some(until_answered(|| server.subscribe(&channel)).await);
                notifier.notify_all();
            }
        }))
    }
}

fn data_timeout(lease: Duration) -> Duration {
    lease.max(SHORTEST_DATA_TIMEOUT)
}

/// A replaced primary goes on taking writes until it is demoted, and all of them are then lost.
async fn follow_failovers(server: Arc<Server>, links: [Arc<Link>; 2]) {
    loop {
        tokio::time::sleep(PRIMARY_POLL).await;
        if let Ok(primary) = server.locate().await {
            futures::future::join_all(links.iter().map(|link| link.follow(&primary))).await;
        }
    }
}

fn accepted(reply: &str) -> Result<Submitted> {
    let refusal = match reply {
        "ok" => return Ok(Submitted::Created),
        "taken" => return Ok(Submitted::IdTaken),
        "busy" => return Ok(Submitted::Busy),
        "full" => return Err(memory::full()),
        "incomplete" => "Redis lost part of the input while it was being sent; nothing ran, so submit it again",
        other => return Err(StoreError::Unreadable(format!("the reply {other:?}"))),
    };
    Err(StoreError::Refused(refusal.into()))
}

fn parse<T: FromStr>(text: impl AsRef<[u8]>) -> Result<T> {
    let parsed = std::str::from_utf8(text.as_ref()).ok().and_then(|text| text.parse().ok());
    parsed.ok_or_else(|| StoreError::Unreadable(format!("a malformed {}", std::any::type_name::<T>())))
}

fn parse_all<T: FromStr>(texts: Vec<String>) -> Result<Vec<T>> {
    texts.into_iter().map(parse).collect()
}

fn texts(rows: &[Json]) -> Vec<&str> {
    rows.iter().map(|row| row.get()).collect()
}

#[async_trait]
impl Notifications for RedisStore {
    async fn listen(&self, topic: Topic) -> Result<Listener> {
        let (subscriber, channel) = match topic {
            Topic::Run(_) => (&self.run_subscriber, &self.keys.run_channel),
            Topic::Stops => (&self.stop_subscriber, &self.keys.stop_channel),
        };
        subscriber.get_or_init(|| self.start_subscriber(channel)).await;
        Ok(self.notifier.listen(topic))
    }
}

#[async_trait]
impl RunWriter for RedisStore {
    async fn upload(&self, run: RunKey, first: usize, rows: &[Json]) -> Result<()> {
        for (chunk, first) in rows.chunks(CHUNK).zip((first..).step_by(CHUNK)) {
            self.expect_room().await?;
            let mut call = script::UPLOAD.on(&[&self.keys.inputs(run)]);
            call.arg((first, millis(UPLOAD_EXPIRY), texts(chunk)));
            accepted(&self.data.call::<String>(&call).await?)?;
        }
        Ok(())
    }

    async fn cache(&self, run: RunKey, results: &[(Digest, Json)]) -> Result<()> {
        for chunk in results.chunks(CHUNK) {
            self.expect_room().await?;
            let mut call = script::CACHE.on(&[&self.keys.cache(run)]);
            call.arg((
                millis(UPLOAD_EXPIRY),
                Vec::from_iter(chunk.iter().map(|(key, json)| (key.to_string(), json.get()))),
            ));
            self.data.call::<()>(&call).await?;
        }
        Ok(())
    }

    async fn discard(&self, run: RunKey) -> Result<()> {
        let keys = &self.keys;
        let mut call = script::DISCARD.on(&[&keys.bundle(run), &keys.inputs(run), &keys.cache(run), &keys.uploads]);
        self.data.call(call.arg(run.to_string())).await
    }

    async fn submit(&self, spec: &Spec, controls: &Controls, bundle: &Json, last_rows: &[Json]) -> Result<Submitted> {
        let (early, last) = last_rows.split_at(last_rows.len().saturating_sub(CHUNK));
        self.upload(spec.key, spec.rows - last_rows.len(), early).await?;
        let keys = &self.keys;
        let data = [keys.run(&spec.id), keys.bundle(spec.key), keys.inputs(spec.key), keys.cache(spec.key)];
        let mut call = script::SUBMIT.on(&[
            &data[0],
            &data[1],
            &data[2],
            &data[3],
            &keys.runs,
            &keys.inbox,
            &keys.uploads,
            &keys.active,
        ]);
        call.arg((spec.id.as_str(), spec.key.to_string(), controls.revision, encode(spec), encode(controls)));
        call.arg((spec.listing(), bundle.get(), spec.rows - last.len(), self.has_room().await?));
        let backlog = matches!(spec.origin, Origin::Api).then(|| self.backlog.to_string());
        call.arg((backlog.unwrap_or_default(), texts(last)));
        accepted(&self.data.call::<String>(&call).await?)
    }

    async fn update_controls(&self, run: &Run, controls: &Controls) -> Result<bool> {
        let Spec { id, key, .. } = &run.spec;
        let mut call = script::UPDATE_CONTROLS.on(&[&self.keys.run(id), &self.keys.inbox, &self.keys.active]);
        call.arg((id.as_str(), key.to_string(), run.controls.revision, controls.revision, encode(controls)));
        self.data.call(call.arg(controls.generation > run.controls.generation)).await
    }

    async fn erase(&self, run: &Run) -> Result<bool> {
        let keys = &self.keys;
        let id = &run.spec.id;
        let key = run.spec.key;
        let record = keys.run(id);
        let mut data = vec![keys.bundle(key), keys.inputs(key), keys.cache(key), keys.results(key), keys.events(key)];
        data.push(keys.pointers(key));
        data.extend(run.spec.pages().map(|page| keys.slots(key, page)));
        let all = [&record, &keys.inbox, &keys.runs, &keys.active, &keys.ended, &keys.with_pointers, &keys.paused]
            .into_iter()
            .chain(&data);
        let mut call = script::ERASE.on(&all.collect::<Vec<_>>());
        call.arg((
            id.as_str(),
            key.to_string(),
            run.controls.revision,
            run.spec.listing(),
            &keys.run_channel,
            encode(&Topic::Run(key)),
        ));
        self.data.call(&call).await
    }
}

#[async_trait]
impl WorkerStore for RedisStore {
    async fn heartbeat(&self, beat: &Heartbeat) -> Result<HeartbeatReply> {
        let keys = &self.keys;
        let mut call = script::HEARTBEAT.on(&[
            &keys.leases,
            &keys.offers,
            &keys.owners,
            &keys.to_stop,
            &keys.inbox,
            &keys.leader,
            &keys.clock,
        ]);
        call.arg((Id(beat.worker.hex()), millis(beat.lease), beat.joining, encode(&beat.registration)));
        Ok(match self.leases.call(&call).await? {
            Some((leader, to_run, to_stop)) => HeartbeatReply::Renewed {
                leader: read_leader(leader)?,
                to_run: parse_all(to_run)?,
                to_stop: parse_all(to_stop)?,
            },
            None => HeartbeatReply::Lapsed,
        })
    }

    async fn leave(&self, worker: WorkerId) -> Result<()> {
        let keys = &self.keys;
        let mut call = script::LEAVE.on(&[&keys.leases, &keys.offers, &keys.departed, &keys.inbox, &keys.clock]);
        self.leases.call(call.arg((Id(worker.hex()), millis(DEPARTURES_KEPT)))).await
    }

    async fn report(&self, worker: WorkerId, started: &[Token], reports: &[AttemptReport]) -> Result<()> {
        let mut call = script::REPORT.on(&[&self.keys.owners, &self.keys.started, &self.keys.inbox]);
        let started = Vec::from_iter(started.iter().map(Token::to_string)).join(" ");
        self.data.call(call.arg((Id(worker.hex()), started)).reports(&self.keys, reports)).await
    }
}

#[async_trait]
impl FleetStore for RedisStore {
    async fn lead(&self, candidate: CandidateId, lease: Duration) -> Result<Option<Box<dyn LeaderSession>>> {
        let epoch = Epoch::random();
        let name = session_name(candidate, epoch);
        let mut call = script::LEAD.on(&[&self.keys.leader, &self.keys.clock]);
        call.arg((candidate.to_string(), &name, millis(lease), &self.keys.stop_channel, encode(&Topic::Stops)));
        let won: bool = self.leases.call(&call).await?;
        let was_in_use = self.seen_in_use.swap(true, Ordering::Relaxed);
        if !won {
            return Ok(None);
        }
        let session = RedisSession::open(&self.server, &self.keys, name, epoch.series(), lease, was_in_use).await?;
        Ok(Some(Box::new(session)))
    }

    async fn has_leader(&self) -> Result<bool> {
        self.data.query(cmd("EXISTS").arg(&self.keys.leader)).await
    }

    async fn snapshot(&self) -> Result<FleetSnapshot> {
        let workers = read_workers(self.data.call(&workers_call(&self.keys)).await?)?;
        let held = FxHashSet::from_iter(workers.owners.iter().map(|(token, _)| *token));
        let cohorts: Vec<Vec<u8>> = self.data.query(cmd("HVALS").arg(&self.keys.admissions)).await?;
        let admissions =
            cohorts.iter().flat_map(|stored| read_cohort(stored)).filter(|(token, _)| held.contains(token));
        let admissions = admissions.filter_map(|(token, admission)| Some((token, admission.ok()?))).collect();
        Ok(FleetSnapshot { workers, admissions })
    }

    async fn memory(&self) -> Result<Option<StoreMemory>> {
        self.read_memory().await
    }

    async fn set_cap(&self, cap: Option<NonZeroU32>) -> Result<()> {
        self.data.call(script::LIMIT.on(&[&self.keys.cap, &self.keys.inbox]).arg(cap)).await
    }
}

#[async_trait]
impl ReplyStore for RedisStore {
    async fn add_reply(&self, reply: &Reply) -> Result<()> {
        self.data.query(cmd("SADD").arg((&self.keys.replies, encode(reply)))).await
    }

    async fn remove_reply(&self, reply: &Reply) -> Result<()> {
        self.data.query(cmd("SREM").arg((&self.keys.replies, encode(reply)))).await
    }

    async fn owed_replies(&self) -> Result<Vec<Reply>> {
        let replies: Vec<Vec<u8>> = self.data.query(cmd("SMEMBERS").arg(&self.keys.replies)).await?;
        replies.iter().map(|reply| decode(reply)).collect()
    }
}
