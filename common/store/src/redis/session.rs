//! A leader's session. It has its own connections, which never reconnect, so it ends with the Redis process it began on.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fanfold_common::encode;
use fanfold_common::ids::{RunId, Series, Token, WorkerId};
use fanfold_common::limits::READ_BYTES;
use fanfold_common::records::{AttemptReport, Commit, Cursor, Grounds, Notice, Recovered, RunUpdate, Workers};
use fanfold_common::run::State;
use fanfold_common::time::{Millis, millis};
use fanfold_runtime::clock::Clock;
use parking_lot::Mutex;
use redis::{InfoDict, ToRedisArgs, cmd};
use rustc_hash::FxHashSet;

use super::cohorts::{Cohorts, read_cohort};
use super::inbox::{Entry, ReadSize, read_entry};
use super::keys::Keys;
use super::link::{Connection, Link};
use super::script::{CHUNK, Call, Id};
use super::server::Server;
use super::workers::{read_workers, workers_call};
use super::{data_timeout, parse, parse_all, script};
use crate::reuse::encode_pointers;
use crate::{LeaderSession, Result, StoreError, Topic, decode};

const LONGEST_BLOCK: Duration = Duration::from_secs(2);

pub struct RedisSession {
    server: Arc<Server>,
    keys: Arc<Keys>,
    name: String,
    series: Series,
    lease: Duration,
    was_in_use: bool,
    writes: Connection,
    /// Opened by its first use, so that it belongs to the thread that renews. It reads nothing, so it may reconnect.
    renewals: Link,
    inbox: Connection,
    read_size: Mutex<ReadSize>,
    cohorts: Mutex<Cohorts>,
}

impl RedisSession {
    pub async fn open(
        server: &Arc<Server>,
        keys: &Arc<Keys>,
        name: String,
        series: Series,
        lease: Duration,
        was_in_use: bool,
    ) -> Result<Self> {
        let primary = server.locate().await?;
        let open = |timeout| Connection::open(server, primary.clone(), timeout);
        let (writes, inbox) = futures::try_join!(open(data_timeout(lease)), open(data_timeout(lease)))?;
        let renewals = Link::new(server, lease / 2);
        let server = server.clone();
        let keys = keys.clone();
        Ok(Self {
            server,
            keys,
            name,
            series,
            lease,
            was_in_use,
            writes,
            renewals,
            inbox,
            read_size: ReadSize::new().into(),
            cohorts: Default::default(),
        })
    }

    fn fenced(&self) -> Fenced {
        let mut call = script::FENCED.on(&[&self.keys.leader]);
        call.arg(&self.name);
        Fenced { call, needed: String::new() }
    }

    fn add_admissions(&self, commands: &mut Fenced, Commit { admitted, closed, .. }: &Commit) {
        let keys = &self.keys;
        let mut cohorts = self.cohorts.lock();
        commands.add_each("HDEL", &keys.admissions, &cohorts.close(closed), |cohort| Id(cohort.hex()));
        for members in admitted.chunks(CHUNK) {
            let (cohort, _) = members[0];
            cohorts.open(cohort, members.iter().map(|(token, _)| *token));
            commands.add(("HSET", &keys.admissions, Id(cohort.hex()), encode(&members)));
        }
        let owned = Vec::from_iter(admitted.iter().filter_map(|(token, admission)| Some((token, admission.worker?))));
        commands.add_each("HSET", &keys.owners, &owned, |(token, worker)| (Id(token.hex()), Id(worker.hex())));
    }

    /// The owners are read before the inbox, so a token that is reported meanwhile is in both, and never in neither.
    async fn open_tokens(&self) -> Result<FxHashSet<Token>> {
        let mut open = FxHashSet::from_iter(parse_all(self.writes.query(cmd("HKEYS").arg(&self.keys.owners)).await?)?);
        let mut read_size = ReadSize::new();
        let mut from = "-".to_owned();
        loop {
            let range = (&self.keys.inbox, &from, "+", "COUNT", read_size.entries);
            let entries: Vec<Entry> = self.writes.query_large(cmd("XRANGE").arg(range), ReadSize::BYTES).await?;
            let mut notices = Vec::new();
            entries.iter().for_each(|(_, fields)| read_entry(fields, &mut notices));
            open.extend(notices.iter().filter_map(|notice| match notice {
                Notice::Reported(token, _) | Notice::Unreadable(token) => Some(*token),
                _ => None,
            }));
            match entries.last().filter(|_| entries.len() == read_size.entries) {
                Some((last, _)) => from = format!("({last}"),
                None => return Ok(open),
            }
            read_size.follow(&entries);
        }
    }

    fn add_run(&self, commands: &mut Fenced, run: &RunUpdate) {
        let keys = &self.keys;
        let id = run.id.as_str();
        commands.needed = keys.bundle(run.key);
        for (address, slot) in &run.slots {
            commands.add(("HSET", keys.slots(run.key, address.page), address.path.as_str(), encode(slot)));
        }
        commands.add_each("HSET", &keys.results(run.key), &run.results, |(row, result)| (*row, encode(result)));
        let kept =
            Vec::from_iter(run.cache.iter().filter_map(|(key, rest)| Some((key.to_string(), rest.as_ref()?.get()))));
        let cache = keys.cache(run.key);
        let emptied = Vec::from_iter(run.cache.iter().filter(|(_, rest)| rest.is_none()));
        commands.add_each("HSET", &cache, &kept, Clone::clone);
        commands.add_each("HDEL", &cache, &emptied, |(key, _)| key.to_string());
        if !run.pointers.is_empty() {
            commands.add(("RPUSH", keys.pointers(run.key), encode_pointers(&run.pointers)));
            commands.add(("ZADD", &keys.with_pointers, Clock::system().now(), Id(run.key.hex())));
        }
        if run.clear_events {
            commands.add(("UNLINK", keys.events(run.key)));
        }
        event_chunks(&run.events).for_each(|chunk| commands.add(("RPUSH", keys.events(run.key), chunk)));
        if let Some(status) = &run.status {
            commands.add(("HSET", keys.run(&run.id), "status", encode(status)));
            commands.add((if status.is_inactive() { "SREM" } else { "SADD" }, &keys.active, id));
            commands.add((if status.state == State::Paused { "SADD" } else { "SREM" }, &keys.paused, id));
            match status.ended_ms {
                Some(ended_ms) => commands.add(("ZADD", &keys.ended, ended_ms, id)),
                None => commands.add(("ZREM", &keys.ended, id)),
            }
        }
        if run.notifies {
            commands.add(("PUBLISH", &keys.run_channel, encode(&Topic::Run(run.key))));
        }
    }
}

/// Cuts lines of events into chunks that fit in one read, unless a single line does not.
fn event_chunks(mut lines: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let end = lines.iter().skip(READ_BYTES / 4).position(|byte| *byte == b'\n');
        let chunk = lines.split_off(..end.map_or(lines.len(), |end| READ_BYTES / 4 + end + 1));
        chunk.filter(|chunk| !chunk.is_empty())
    })
}

/// Commands that run only while the session is current.
struct Fenced {
    call: Call,
    /// The key that must exist for the commands added next to run.
    needed: String,
}

impl Fenced {
    fn add(&mut self, command: impl ToRedisArgs) {
        self.call.arg((&self.needed, command.num_of_args(), command));
    }

    fn add_each<T, A: ToRedisArgs>(&mut self, verb: &str, key: &str, things: &[T], args: impl Fn(&T) -> A) {
        for chunk in things.chunks(CHUNK) {
            let chunk: Vec<A> = chunk.iter().map(&args).collect();
            self.call.arg((&self.needed, 2 + chunk.len() * chunk[0].num_of_args(), verb, key, chunk));
        }
    }
}

fn unless_deposed(is_current: bool) -> Result<()> {
    is_current.then_some(()).ok_or(StoreError::Deposed)
}

#[async_trait]
impl LeaderSession for RedisSession {
    fn series(&self) -> Series {
        self.series
    }

    async fn renew(&self) -> Result<()> {
        let mut commands = self.fenced();
        commands.add(("PEXPIRE", &self.keys.leader, millis(self.lease)));
        unless_deposed(self.renewals.call(&commands.call).await?)
    }

    async fn resign(&self) -> Result<()> {
        let mut commands = self.fenced();
        commands.add(("DEL", &self.keys.leader));
        unless_deposed(self.renewals.call(&commands.call).await?)
    }

    async fn recover(&self) -> Result<Recovered> {
        let keys = &self.keys;
        let mut call = script::RECOVER.on(&[&keys.leader, &keys.server, &keys.admissions, &keys.active, &keys.clock]);
        // Some hosted services forbid `INFO` in scripts.
        let process: Option<String> = self.writes.query::<InfoDict>(cmd("INFO").arg("server")).await?.get("run_id");
        call.arg((&self.name, millis(self.lease), self.was_in_use, process.unwrap_or_default()));
        let reply = self.writes.call::<Option<_>>(&call).await?;
        let (cohorts, runs, quiet_ms): (Vec<Vec<u8>>, _, _) = reply.ok_or(StoreError::Deposed)?;
        let open = self.open_tokens().await?;
        let quiet_for = Duration::from_millis(quiet_ms);
        let mut recovered = Recovered { runs: parse_all(runs)?, quiet_for, ..Recovered::default() };
        for stored in cohorts {
            let mut members = read_cohort(&stored);
            let Some(&(cohort, _)) = members.first() else { continue };
            members.retain(|(token, _)| open.contains(token));
            self.cohorts.lock().open(cohort, members.iter().map(|(token, _)| *token));
            for (token, member) in members {
                match member {
                    Ok(admission) => recovered.admissions.push((token, admission)),
                    Err(run) => recovered.unreadable.push(run),
                }
            }
        }
        // A pause that cannot be read is forgotten: at worst its provider answers 429 again.
        let queues: Option<Vec<u8>> = self.writes.query(cmd("GET").arg(&keys.queues)).await?;
        recovered.queues = queues.and_then(|queues| decode(&queues).ok()).unwrap_or_default();
        let deaths: Vec<(String, u32)> = self.writes.query(cmd("HGETALL").arg(&keys.deaths)).await?;
        recovered.deaths = deaths.into_iter().map(|(id, deaths)| Ok((parse(id)?, deaths))).collect::<Result<_>>()?;
        Ok(recovered)
    }

    async fn workers(&self) -> Result<Workers> {
        if self.server.has_left(&self.writes.url) {
            return Err(self.server.unavailable("another server has become its primary"));
        }
        read_workers(self.writes.call(&workers_call(&self.keys)).await?)
    }

    async fn notices(&self, mut cursor: Cursor) -> Result<(Cursor, Vec<Notice>)> {
        let mut notices = Vec::new();
        let mut bytes = 0;
        loop {
            let count = self.read_size.lock().entries;
            let mut read = cmd("XREAD");
            read.arg(("COUNT", count, notices.is_empty().then_some(("BLOCK", millis(LONGEST_BLOCK)))));
            read.arg(("STREAMS", &self.keys.inbox, format!("{}-{}", cursor.0, cursor.1)));
            let streams: Option<Vec<(String, Vec<Entry>)>> = self.inbox.query_large(&read, ReadSize::BYTES).await?;
            let entries = streams.and_then(|mut streams| streams.pop()).unwrap_or_default().1;
            bytes += self.read_size.lock().follow(&entries);
            for (id, fields) in &entries {
                let (time, sequence) = id.split_once('-').unwrap_or_default();
                cursor = Cursor(parse(time)?, parse(sequence)?);
                read_entry(fields, &mut notices);
            }
            if !notices.is_empty() && (entries.len() < count || bytes > READ_BYTES) {
                return Ok((cursor, notices));
            }
        }
    }

    async fn revoke(&self, owner: Option<WorkerId>, grounds: Grounds, reports: &[AttemptReport]) -> Result<()> {
        let keys = &self.keys;
        let mut call =
            script::REVOKE.on(&[&keys.leader, &keys.owners, &keys.started, &keys.inbox, &keys.leases, &keys.clock]);
        call.arg((&self.name, owner.map(|worker| worker.to_string()).unwrap_or_default()));
        call.arg(grounds == Grounds::Undelivered);
        unless_deposed(self.writes.call(call.reports(keys, reports)).await?)
    }

    async fn commit(&self, commit: &Commit) -> Result<()> {
        let keys = &self.keys;
        let mut commands = self.fenced();
        if let Some(Cursor(time, sequence)) = commit.applied {
            commands.add(("XTRIM", &keys.inbox, "MINID", format!("{time}-{}", sequence + 1)));
        }
        self.add_admissions(&mut commands, commit);
        commands.add_each("SREM", &keys.to_stop, &commit.stopped, |token| Id(token.hex()));
        commands.add_each("SADD", &keys.to_stop, &commit.to_stop, |token| Id(token.hex()));
        if !commit.to_stop.is_empty() {
            commands.add(("PUBLISH", &keys.stop_channel, encode(&Topic::Stops)));
        }
        commit.queues.iter().for_each(|queues| commands.add(("SET", &keys.queues, encode(queues))));
        for (id, deaths) in &commit.deaths {
            match deaths {
                0 => commands.add(("HDEL", &keys.deaths, id.as_str())),
                _ => commands.add(("HSET", &keys.deaths, id.as_str(), deaths)),
            }
        }
        commit.runs.iter().for_each(|run| self.add_run(&mut commands, run));
        unless_deposed(self.writes.call(&commands.call).await?)
    }

    async fn ended_before(&self, before_ms: Millis) -> Result<Vec<RunId>> {
        let range = (&self.keys.ended, 0, format!("({before_ms}"), "BYSCORE", "LIMIT", 0, CHUNK);
        parse_all(self.writes.query(cmd("ZRANGE").arg(range)).await?)
    }
}
