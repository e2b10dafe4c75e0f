//! Connects to RabbitMQ, with timeouts, and with errors that hold its address and never its password.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use fanfold_runtime::config::{Address, Config};
use lapin::tcp::OwnedTLSConfig;
use lapin::uri::AMQPUri;
use lapin::{Connection, DefaultConnectionBuilder};

use super::{QueueError, Result};

/// lapin has no timeouts of its own, and a silent or blocked connection fails no call.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Broker(Arc<Settings>);

struct Settings {
    address: Address,
    uri: AMQPUri,
    ca: Option<String>,
}

impl Broker {
    pub fn new(address: &Address, config: &Config) -> Result<Self> {
        fanfold_runtime::tls::install_provider();
        let mut uri: AMQPUri =
            address.expose().as_str().parse().map_err(|_| QueueError("`amqp_url` is malformed".into()))?;
        // A trailing slash names the virtual host "", which nobody means.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        // The broker keeps a frozen worker's mailbox until it has missed two heartbeats.
        uri.query.heartbeat.get_or_insert((config.lease.as_secs() / 2).clamp(1, 60) as u16);
        let ca = config.tls_ca().map_err(|error| QueueError(error.to_string()))?;
        Ok(Self(Arc::new(Settings { address: address.clone(), uri, ca })))
    }

    pub async fn connect(&self) -> Result<Connection> {
        let tls = OwnedTLSConfig { identity: None, cert_chain: self.0.ca.clone() };
        self.answer(async {
            DefaultConnectionBuilder::new()?.with_uri(self.0.uri.clone()).with_tls_config(tls).connect().await
        })
        .await
    }

    pub fn error(&self, cause: impl Display) -> QueueError {
        QueueError(format!("cannot use RabbitMQ at {}: {cause}", self.0.address))
    }

    pub async fn answer<T>(&self, request: impl Future<Output = lapin::Result<T>>) -> Result<T> {
        let answer = tokio::time::timeout(PATIENCE, request).await.map_err(|_| self.error("it does not answer"))?;
        answer.map_err(|error| self.error(error))
    }
}
