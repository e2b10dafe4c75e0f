//! The same flow on BullMQ's Rust client: children under a global concurrency limit, and a parent that merges them.
//! The parent pushes its result to a list that the caller waits on, which is quicker than BullMQ's own events.

use std::process::Command;
use std::time::Duration;

use bullmq::options::RedisConnectionOptions;
use bullmq::{FlowJob, FlowProducer, FlowProducerOptions, Job, Queue, QueueOptions, Worker, WorkerOptions};
use redis::aio::MultiplexedConnection;
use serde_json::{Value, json};

use crate::rig::{Process, Rig, texts, timed};

fn connection(url: &str) -> RedisConnectionOptions {
    RedisConnectionOptions { url: url.into(), ..Default::default() }
}

async fn plain_connection(url: &str) -> MultiplexedConnection {
    let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    redis::Client::open(url).unwrap().get_multiplexed_async_connection_with_config(&config).await.unwrap()
}

#[tokio::main]
pub async fn work(url: &str) {
    let concurrency = std::env::var("CONCURRENCY").unwrap().parse().unwrap();
    let options = |concurrency| WorkerOptions { connection: connection(url), concurrency, ..Default::default() };
    let item = |job: Job, _| async move {
        if let Some(ms @ 1..) = job.data()[2].as_u64() {
            // The timer of Fanfold's `sleep`.
            futures_timer::Delay::new(Duration::from_millis(ms)).await;
        }
        Ok(job.data().clone())
    };
    let replies = plain_connection(url).await;
    let merge = move |job: Job, _| {
        let mut replies = replies.clone();
        async move {
            let mut parts = Vec::from_iter(job.get_children_values().await?.into_values());
            parts.sort_by_key(|part| part[0].as_u64());
            let merged = Value::from_iter(parts.iter_mut().map(|part| part[1].take()));
            redis::cmd("RPUSH").arg("replies").arg(merged.to_string()).exec_async(&mut replies).await.unwrap();
            Ok(Value::Null)
        }
    };
    let _items = Worker::with_options("items", item, options(concurrency)).await.unwrap();
    let _merges = Worker::with_options("merge", merge, options(1)).await.unwrap();
    std::future::pending::<()>().await;
}

pub struct Bull<'r> {
    rig: &'r Rig,
    flows: FlowProducer,
    replies: MultiplexedConnection,
    _workers: [Process; 2],
}

impl<'r> Bull<'r> {
    pub fn start(rig: &'r Rig, cap: usize) -> Self {
        let url = rig.redis_url();
        rig.redis::<()>(&["FLUSHALL"]);
        let worker = |_| {
            Process::quiet(
                Command::new(std::env::current_exe().unwrap())
                    .args(["bull-worker", &url])
                    .env("CONCURRENCY", (cap / 2).to_string()),
            )
        };
        let mut bull = rig.runtime.block_on(async {
            let queue =
                Queue::with_options("items", QueueOptions { connection: connection(&url), ..Default::default() })
                    .await
                    .unwrap();
            queue.set_global_concurrency(cap as u64).await.unwrap();
            let flows =
                FlowProducer::with_options(FlowProducerOptions::new().connection(connection(&url))).await.unwrap();
            Self { rig, flows, replies: plain_connection(&url).await, _workers: [0, 1].map(worker) }
        });
        bull.seconds(cap, 50);
        bull
    }

    pub fn seconds(&mut self, count: usize, ms: u64) -> f64 {
        let items = texts(count);
        let (seconds, (_, merged)): (_, (String, String)) = timed(|| {
            let children = items
                .iter()
                .enumerate()
                .map(|(index, text)| FlowJob::new("item", "items", json!([index, text, ms])).unwrap());
            let flow = FlowJob { children: Some(children.collect()), ..FlowJob::new("merge", "merge", ()).unwrap() };
            self.rig.runtime.block_on(async {
                self.flows.add(flow).await.unwrap();
                redis::cmd("BLPOP").arg("replies").arg(0).query_async(&mut self.replies).await.unwrap()
            })
        });
        assert!(serde_json::from_str::<Vec<String>>(&merged).unwrap() == items, "a wrong result from BullMQ");
        seconds
    }
}
