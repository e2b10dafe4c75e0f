//! Finds the primary of a namespace's shard in a Redis Cluster.
//!
//! All of a namespace's keys are in one slot, so the cluster client only keeps track of the nodes. The work goes over
//! plain connections to that primary: the client would carry a leader's session over to a replica that had lost writes.

use std::time::Duration;

use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::{ErrorKind, RedisResult, TlsCertificates, Value, cmd, from_redis_value_ref};
use url::Url;

const NODE_TIMEOUT: Duration = Duration::from_secs(1);
const RETRIES: u32 = 3;
const RETRY_WAIT_MS: u64 = 50;

pub struct Cluster {
    nodes: ClusterConnection,
    slot: u16,
}

impl Cluster {
    pub async fn connect(
        nodes: impl Iterator<Item = Url>,
        certificates: Option<TlsCertificates>,
        key: &str,
    ) -> RedisResult<Self> {
        let builder = ClusterClient::builder(nodes)
            .connection_timeout(NODE_TIMEOUT)
            .response_timeout(NODE_TIMEOUT)
            .overall_response_timeout(Some(NODE_TIMEOUT * RETRIES))
            .retries(RETRIES)
            .min_retry_wait(RETRY_WAIT_MS / 2)
            .max_retry_wait(RETRY_WAIT_MS);
        let client = certificates.into_iter().fold(builder, |builder, ours| builder.certs(ours)).build()?;
        let mut nodes = client.get_async_connection().await?;
        let slot = cmd("CLUSTER").arg(("KEYSLOT", key)).query_async(&mut nodes).await?;
        Ok(Self { nodes, slot })
    }

    /// Its host and port.
    pub async fn primary(&self) -> RedisResult<(String, u16)> {
        let ranges: Vec<Vec<Value>> = cmd("CLUSTER").arg("SLOTS").query_async(&mut self.nodes.clone()).await?;
        for range in &ranges {
            if let [Value::Int(first), Value::Int(last), Value::Array(primary), ..] = &range[..]
                && let [host, port, ..] = &primary[..]
                && (*first..=*last).contains(&self.slot.into())
            {
                let host: Option<String> = from_redis_value_ref(host)?;
                return Ok((host.unwrap_or_default(), from_redis_value_ref(port)?));
            }
        }
        Err((ErrorKind::ClusterConnectionNotFound, "no node of the cluster has the namespace's slot").into())
    }
}
